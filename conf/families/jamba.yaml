title: Jamba
model_types: [jamba]
extends: llama
final_norm: model.final_layernorm
not_smoothed: The router shares its norm with the experts, and must stay as it is.
parts:
  mixer:
    module: mamba
    norm: input_layernorm
    layers: {in_proj: input, x_proj: other, dt_proj: other, out_proj: output}
    reads: {x_proj: null, dt_proj: null}
    never_quantized: [in_proj, x_proj, dt_proj, out_proj]  # vLLM's Mamba 1 takes no quantized layer.
  mlp: &mlp
    module: feed_forward
    norm: pre_ff_layernorm
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fed_by: {down: up}
    fused: [[gate, up]]
  experts: {<<: *mlp, module: feed_forward.experts.*}
  router:
    module: feed_forward
    norm: pre_ff_layernorm
    layers: {router: router}
