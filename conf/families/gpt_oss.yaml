title: gpt-oss
model_types: [gpt_oss]
extends: llama
not_smoothed: >-
  The router shares its norm with the experts, and must stay as it is. The experts clamp what up computes and add 1 to
  it, so it cannot take a factor.
parts:
  experts:
    module: mlp.experts.*
    norm: post_attention_layernorm
    layers: {gate_up_proj: gate_up, down_proj: down}  # The rows of gate and up alternate, and engines want them so.
  router:
    module: mlp
    norm: post_attention_layernorm
    layers: {router: router}
