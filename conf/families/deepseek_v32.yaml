title: DeepSeek V3.2
model_types: [deepseek_v32]
extends: deepseek_v2
not_smoothed: >-
  The router, and the indexer's wk and weights_proj, must stay as they are, and so must the norms that they read. The
  rows of kv_b_proj alternate between keys and values, so o_proj's factors are not moved there.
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
      indexer.wq_b: other
      indexer.wk: other
      indexer.weights_proj: other
    reads:
      {q_b_proj: self_attn.q_a_layernorm, indexer.wq_b: self_attn.q_a_layernorm, kv_b_proj: self_attn.kv_a_layernorm}
    never_quantized: [indexer.wk, indexer.weights_proj]  # Engines hold them in 16 bits.
    fused: [[q_a, kv_a]]
