title: DeepSeek V3.2
model_types: [deepseek_v32]
extends: deepseek_v2
checked_in_vllm:
  depth: matching
  why: The CPU build has no kernel for sparse attention.
not_smoothed: The indexer's wk and weights_proj must stay as they are, and so must the norm that they read.
parts:
  attention:
    module: self_attn
    norm: input_layernorm
    layers:
      q_a_proj: q_a
      q_b_proj: q_b
      kv_a_proj_with_mqa: kv_a
      kv_b_proj: kv_b
      o_proj: output
      indexer.wq_b: index_q
      indexer.wk: other
      indexer.weights_proj: other
    reads:
      {q_b_proj: self_attn.q_a_layernorm, indexer.wq_b: self_attn.q_a_layernorm, kv_b_proj: self_attn.kv_a_layernorm}
    never_quantized: [indexer.wk, indexer.weights_proj]  # Engines hold them in 16 bits.
    fed_by: {output: kv_b}
    feed: last_rows_of_each_head
    fused: [[q_a, kv_a]]
engines:
  sglang:
    draft_module: model.decoder
    renamed: {'\.decoder\.eh_proj$': .eh_proj}
    rejected_shared_experts: [partly excluded]
    also_excluded: {'^(.*)\.eh_proj$': '\1'}  # It leaves the MTP block unquantized if the block's own name is listed.
    in_format:
      compressed_tensors:
        also_excluded: {'\.eh_proj$': 're:model[.]decoder[.]'}  # Its name for the MTP block.
