title: gpt-oss
model_types: [gpt_oss]
extends: llama
checked_in_vllm:
  depth: matching
  why: The CPU build has no kernel for quantized experts, and no loader for unquantized ones.
not_smoothed: The experts clamp what up computes and add 1 to it, so it cannot take a factor.
parts:
  experts:
    module: mlp.experts.*
    norm: post_attention_layernorm
    layers: {gate_up_proj: gate_up, down_proj: down}  # The rows of gate and up alternate, and engines want them so.
  router:
    module: mlp
    norm: post_attention_layernorm
    layers: {router: router}
engines:
  vllm:
    rules: [{schemes: [mxfp4_fp8], layers: experts, gpus: [gfx950], support: native}]
    no_exclusions: ["*.experts.*"]  # Its loader for Quark checkpoints skips unquantized experts in silence.
    rejected_expert_schemes: [nvfp4, "int4_wo_*", "uint4_wo_*"]  # Its experts in these have no biases.
    in_format:
      compressed_tensors: {rejected_expert_schemes: ["*"]}  # It reads this format's experts only stacked.
  sglang:
    rejected_schemes: {"*.self_attn.*": ["*"]}  # It builds them unquantized.
    # Its experts in FP8 have no biases, and it chooses a kernel for this family that lacks MXFP4.
    rejected_expert_schemes: [fp8, ptpc_fp8, fp8_block, mxfp8, mxfp4]
    in_format:
      compressed_tensors: {rejected_expert_schemes: ["*"]}  # It reads this format's experts only stacked.
