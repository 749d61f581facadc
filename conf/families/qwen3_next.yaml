title: Qwen3-Next
model_types: [qwen3_next]
extends: qwen2_moe
norm_offset: 1
not_smoothed: >-
  In linear attention all heads share the gains of the norm before out_proj, so a channel has no gain of its own.
parts:
  mixer:
    module: linear_attn
    norm: input_layernorm
    layers: {in_proj_qkvz: input, in_proj_ba: other, out_proj: output}
engines:
  vllm: {no_overrides: ["*.in_proj_qkvz", "*.in_proj_ba"]}
  sglang:
    rejected_shared_experts: [quantized alone]
    splits_qkv: true
    rejected_schemes: {"*.in_proj_ba": [fp8_block]}  # It takes b and a for two layers, each shorter than a block.
    in_format:
      compressed_tensors: {rejected_shared_experts: [in another scheme]}
