title: StarCoder2
model_types: [starcoder2]
extends: llama
no_rotation: its norms subtract the mean, which a rotation does not keep
not_smoothed: The MLP has no gate, and a factor cannot pass through its activation.
parts:
  mlp:
    module: mlp
    norm: post_attention_layernorm
    layers: {c_fc: up, c_proj: down}
