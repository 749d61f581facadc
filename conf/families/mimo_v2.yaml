title: MiMo V2
model_types: [mimo_v2_flash]
extends: mixtral
parts:
  attention:
    module: self_attn
    norm: input_layernorm
    layers: {q_proj: q, k_proj: k, v_proj: v, o_proj: output}
    fused: [[q, k, v]]
not_smoothed: >-
  The router shares its norm with the experts, and must stay as it is. Its blocks differ in their number of KV heads, so
  o_proj takes no factor.
