title: GLM-4 (0414) and GLM-Z1
model_types: [glm4]
extends: llama
no_rotation: it has a norm after each sub-layer, which a rotation cannot pass through
parts:
  mlp:
    module: mlp
    norm: post_attention_layernorm
    layers: {gate_up_proj: gate_up, down_proj: down}
    fed_by: {down: gate_up}
