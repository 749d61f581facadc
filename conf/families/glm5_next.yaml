# As in Kimi Linear, most blocks have linear attention in a module that is called self_attn too.
title: GLM-5 Next
model_types: [glm5_next, glm5_next_text]
extends: deepseek_v32
checked_in_vllm:
  depth: matching
  why: The CPU build has no kernel for its linear or its sparse attention.
no_rotation: its hyper-connections mix several residual streams with weights that are not linear layers
not_smoothed: The MLPs clamp what up computes, so it cannot take a factor.
parts:
  attention:  # Some versions of vLLM build all of it unquantized.
    module: self_attn
    norm: input_layernorm
    layers:
      {q_a_proj: q_a, q_b_proj: q_b, kv_a_proj_with_mqa: kv_a, kv_b_proj: kv_b, o_proj: output, indexer.wq_b: index_q,
       indexer.wk: other, indexer.weights_proj: other}
    never_quantized:
      [q_a_proj, q_b_proj, kv_a_proj_with_mqa, kv_b_proj, o_proj, indexer.wq_b, indexer.wk, indexer.weights_proj]
  mixer:
    module: self_attn
    norm: input_layernorm
    layers:
      {q_proj: input, k_proj: input, v_proj: input, b_proj: b, f_a_proj: a, f_b_proj: other, g_a_proj: other,
       g_b_proj: other}
    never_quantized: [q_proj, k_proj, v_proj, b_proj, f_a_proj, f_b_proj, g_a_proj, g_b_proj]
  mlp: &mlp
    module: mlp
    norm: post_attention_layernorm
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fused: [[gate, up]]
  experts: {<<: *mlp, module: mlp.experts.*, fused: []}
  shared_experts: {<<: *mlp, module: mlp.shared_experts}
engines:
  sglang:
    rejected_shared_experts: [partly excluded, quantized alone]  # It fuses them with the routed ones.
    in_format:
      compressed_tensors: {rejected_shared_experts: [in another scheme]}
