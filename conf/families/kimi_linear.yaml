# Most blocks have linear attention, whose module is called self_attn too. transformers cannot run Kimi K3.
title: Kimi Linear and Kimi K3
model_types: [kimi_linear, kimi_k3]
extends: deepseek_v2
checked_in_vllm:
  depth: matching
  why: The CPU build has no kernel for its linear attention.
no_rotation_with: {attn_res_block_size: its blocks weigh earlier blocks' outputs with norms of their own}
not_smoothed: >-
  The gates of linear attention must stay as they are, and so must the norm that they read. Kimi K3's experts work in a
  latent space, and read no norm.
parts:
  attention:
    module: self_attn
    norm: input_layernorm
    layers: {q_a_proj: q_a, q_b_proj: q_b, kv_a_proj_with_mqa: kv_a, kv_b_proj: kv_b, o_proj: output}
    reads: {q_b_proj: self_attn.q_a_layernorm, kv_b_proj: self_attn.kv_a_layernorm}
    never_quantized: [q_a_proj, kv_a_proj_with_mqa]  # Engines may join them with g_proj.
  mixer:
    module: self_attn
    norm: input_layernorm
    layers:
      {q_proj: input, k_proj: input, v_proj: input, g_proj: z, b_proj: b, f_a_proj: a, f_b_proj: other, g_a_proj: other,
       g_b_proj: other}
    reads: {f_b_proj: null, g_b_proj: null}
    # Each engine joins another set of these, under a name of its own.
    never_quantized: [q_proj, k_proj, v_proj, g_proj, b_proj, f_a_proj, f_b_proj, g_a_proj, g_b_proj]
  mlp:
    module: ""
    norm: post_attention_layernorm
    layers:
      {mlp.gate_proj: gate, mlp.up_proj: up, mlp.down_proj: down, mlp.routed_expert_down_proj: input,
       mlp.routed_expert_up_proj: output, self_attention_res_proj: other, mlp_res_proj: other}
    never_quantized: [mlp.routed_expert_down_proj, mlp.routed_expert_up_proj, self_attention_res_proj, mlp_res_proj]
    fed_by: {down: up}
    fused: [[gate, up]]
engines:
  vllm:
    # Its class for ROCm does not know which layers it has fused.
    renamed:
      {'\.(q_a_proj|kv_a_proj_with_mqa)$': .fused_qkv_a_proj, '\.(k|v|b|f_a)_proj$': .in_proj_qkvgfab}
    also_named: {'\.up_proj$': .gate_up_proj}
    in_format:
      compressed_tensors: {rejected_schemes: {"*_proj": ["mxfp4*", nvfp4, "*int4_*"]}}  # Only experts may be packed.
  sglang:
    renamed: {'^language_model\.': '', '\.block_sparse_moe\.': .mlp.}
    also_named: {'\.up_proj$': .gate_up_proj}
    also_excluded: {'^(?:language_model\.)?(.*)\.f_a_proj$': 're:\1[.](fused_)?qkvg?_proj'}
    # Kimi Linear's class gives these no name.
    no_overrides: ["model.*.shared_experts.*"]
    no_exclusions: ["model.*.shared_experts.*"]
    in_format:
      compressed_tensors: {rejected_schemes: {"*.kv_b_proj": ["int4_*", nvfp4, "mxfp4*", "uint4_*"]}}  # It cannot unpack it.
