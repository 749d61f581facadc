title: DeepSeek V2
model_types: [deepseek_v2]
extends: glm4_moe
parts:
  attention:
    module: self_attn
    norm: input_layernorm
    layers: {q_proj: q, q_a_proj: q_a, q_b_proj: q_b, kv_a_proj_with_mqa: kv_a, kv_b_proj: kv_b, o_proj: output}
    reads: {q_b_proj: self_attn.q_a_layernorm, kv_b_proj: self_attn.kv_a_layernorm}
    fed_by: {output: kv_b}
    feed: last_rows_of_each_head
    fused: [[q_a, kv_a]]
engines:
  sglang:
    rejected_shared_experts: [partly excluded]
