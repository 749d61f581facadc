title: Nemotron-4 and Minitron
model_types: [nemotron]
extends: llama
norm_offset: 1
no_rotation: its norms subtract the mean, which a rotation does not keep
not_smoothed: The MLP squares what up computes, so it cannot take a factor as it is.
parts:
  mlp:
    module: mlp
    norm: post_attention_layernorm
    layers: {up_proj: up, down_proj: down}
