title: Gemma 2
model_types: [gemma2]
extends: gemma
no_rotation: it has a norm after each sub-layer, which a rotation cannot pass through
defaults: {sliding_window_pattern: 2}
parts:
  mlp:
    module: mlp
    norm: pre_feedforward_layernorm
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fed_by: {down: up}
    fused: [[gate, up]]
