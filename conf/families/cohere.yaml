title: Command R, Command A and Aya
model_types: [cohere2, cohere]
extends: llama
no_rotation: its norms subtract the mean, which a rotation does not keep
parts:
  mlp:
    module: mlp
    norm: input_layernorm  # Attention and the MLP run side by side.
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fed_by: {down: up}
    fused: [[gate, up]]
