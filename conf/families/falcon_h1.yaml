title: Falcon-H1
model_types: [falcon_h1]
extends: llama
final_norm: model.final_layernorm
not_smoothed: Not every model of the family has a norm before Mamba's out_proj.
parts:
  mixer:
    module: mamba
    norm: input_layernorm  # Attention and Mamba run side by side.
    layers: {in_proj: input, out_proj: output}
  mlp:
    module: feed_forward
    norm: pre_ff_layernorm
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fed_by: {down: up}
    fused: [[gate, up]]
