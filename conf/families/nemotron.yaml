title: Nemotron-4 and Minitron
model_types: [nemotron]
extends: llama
norm_offset: 1
no_rotation: its norms subtract the mean, which a rotation does not keep
parts:
  mlp:
    module: mlp
    norm: post_attention_layernorm
    layers: {up_proj: up, down_proj: down}
    fed_by: {down: up}
    feed: squared_rows
