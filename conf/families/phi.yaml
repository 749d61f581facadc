title: Phi-1.5 and Phi-2
model_types: [phi]
final_norm: model.final_layernorm
no_rotation: its norms subtract the mean, which a rotation does not keep
not_smoothed: The MLP has no gate, and a factor cannot pass through its activation.
parts:
  attention:
    module: self_attn
    norm: input_layernorm
    layers: {q_proj: q, k_proj: k, v_proj: v, dense: output}
    fed_by: {output: v}
    fused: [[q, k, v]]
  mlp:
    module: mlp
    norm: input_layernorm  # Attention and the MLP run side by side.
    layers: {fc1: up, fc2: down}
