title: DeepSeek V4
model_types: [deepseek_v4]
checked_in_vllm:
  depth: matching
  why: The CPU build has no kernel for its attention, except in block FP8.
final_norm: norm
cached_norms: [kv_norm, compressor.kv_norm]
no_rotation: its hyper-connections mix several residual streams with weights that are not linear layers
not_smoothed: >-
  The MLPs clamp what up computes, so it cannot take a factor. The compressors and wo_a must stay as they are, and so
  must the norms that they read.
parts:
  attention:
    module: attn
    norm: attn_norm
    layers:
      wq_a: q_a
      wq_b: q_b
      wkv: kv_a
      wo_a: other
      wo_b: output
      compressor.wkv: other
      compressor.wgate: other
      indexer.wq_b: index_q
      indexer.weights_proj: other
      indexer.compressor.wkv: other
      indexer.compressor.wgate: other
    reads: {wq_b: attn.q_norm, indexer.wq_b: attn.q_norm, wo_a: null}
    # wo_a is one matrix for each group of heads, not a linear layer. Engines hold the others in 16 bits.
    never_quantized:
      [wo_a, compressor.wkv, compressor.wgate, indexer.weights_proj, indexer.compressor.wkv, indexer.compressor.wgate]
    fused: [[q_a, kv_a]]
  experts:
    module: ffn.experts.*
    norm: ffn_norm
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
  shared_experts:
    module: ffn.shared_experts
    norm: ffn_norm
    layers: {w1: gate, w3: up, w2: down}
    fused: [[gate, up]]
  router:
    module: ffn
    norm: ffn_norm
    layers: {gate: router}
engines:
  vllm:
    rejected_tensors: ["*.input_scale"]  # Its classes for ROCm and for a CPU take every input scale for NVFP4's.
    also_as_released: ["*.wo_a", "mtp.*.e_proj", "mtp.*.h_proj"]
    # It builds the draft head as one more block.
    renamed: {'^(mtp.*shared_experts)\.w2$': '\1.down_proj', '^mtp\.0\.': 'model.layers.{second_number}.'}
  atom:
    # It builds all experts as it finds the first block's, in MXFP4 or in block FP8.
    no_exclusions: ["*.experts.*"]
    no_overrides: ["*.experts.*"]
    rejected_expert_schemes: [fp8, ptpc_fp8, mxfp8]
  sglang:
    also_as_released: ["mtp.*.e_proj", "mtp.*.h_proj"]
    rejected_shared_experts: [partly excluded]
    also_excluded: {'^(.*\.attn)\.wq_a$': '\1.wqkv_a'}
    # It fuses wq_a with wkv by joining their rows, which suits neither a scale for a whole tensor nor INT4.
    rejected_schemes: {"*.wq_a": [fp8, nvfp4, "*int4_*"]}
    in_format:
      compressed_tensors:
        rejected_schemes: {"*.wkv": ["mxfp4*"]}  # It drops packed weights as it fuses them.
        renamed:
          {'^layers\.': model.layers., '\.attn\.': .self_attn., '\.ffn\.': .mlp., '\.self_attn\.(wq_a|wkv)$': .self_attn.wqkv_a,
           '\.w1$': .gate_proj, '\.w3$': .up_proj, '\.w2$': .down_proj}
