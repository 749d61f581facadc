title: MiniMax M3
model_types: [minimax_m3_vl, minimax_m3_vl_text]
extends: glm4_moe
checked_in_vllm:
  depth: matching
  why: The CPU build has no kernel for sparse attention.
norm_offset: 1
projectors: ["*patch_merge_mlp.linear_2"]
not_smoothed: The MLPs clamp what up computes and add 1 to it, so it cannot take a factor.
parts:
  attention:
    module: self_attn
    norm: input_layernorm
    layers: {q_proj: q, k_proj: k, v_proj: v, index_q_proj: index_q, index_k_proj: index_k, o_proj: output}
    fed_by: {output: v}
    fused: [[q, k, v, index_q, index_k]]
  mlp: &mlp
    module: mlp
    norm: post_attention_layernorm
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fused: [[gate, up]]
  experts: {<<: *mlp, module: mlp.experts.*, fused: []}
  shared_experts: {<<: *mlp, module: mlp.shared_experts}
engines:
  vllm:
    renamed: {'^.*\.mtp\.layers\.(\d+)\.(transformer_layer\.)?': 'model.layers.\1.'}
    names_mislead: true  # To other engines, those of its draft head are the first block's.
    reads_kv_scales: false  # Its class for ROCm drops them in the blocks with sparse attention.
    # It joins the indexer's layers to q, k and v, and has room for only three scales of a whole tensor.
    rejected_schemes: {"*.index_q_proj": [fp8, int8, mxfp4_fp8, nvfp4]}
