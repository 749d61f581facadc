title: Apertus
model_types: [apertus]
final_norm: model.norm
not_smoothed: The MLP has no gate, and a factor cannot pass through its activation.
parts:
  attention:
    module: self_attn
    norm: attention_layernorm
    layers: {q_proj: q, k_proj: k, v_proj: v, o_proj: output}
    fed_by: {output: v}
    fused: [[q, k, v]]
  mlp:
    module: mlp
    norm: feedforward_layernorm
    layers: {up_proj: up, down_proj: down}
