title: Kimi K2.5
model_types: [kimi_k25]
extends: deepseek_v3
checked_in_vllm:
  depth: matching
  why: vLLM starts only with Kimi's own image processor, which the tiny model lacks.
any_language_model: true
projectors: ["*mm_projector.proj.2"]
engines:
  sglang:
    # With AITER, it looks for the quantization_config of shared experts in FP8 inside text_config, and finds none.
    rejected_schemes: {"*.shared_experts.*": [fp8, ptpc_fp8, fp8_block, mxfp8]}
    also_named: {'\.up_proj$': .gate_up_proj}  # Here it does not know which layers that one fuses.
    in_format:
      compressed_tensors: {renamed: {'^language_model\.': ''}}
