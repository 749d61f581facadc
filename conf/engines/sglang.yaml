# Read from srt/layers/quantization/quark/ (quark.py, schemes/), srt/layers/quantization/kv_cache.py,
# srt/layers/quantization/__init__.py, srt/model_loader/weight_utils.py, srt/layers/attention/,
# srt/arg_groups/fields/, srt/environ.py and srt/entrypoints/http_server.py.
# tests/engines/test_sglang_families.py runs its loader on each family, but no kernel, so the rules for GPUs were only
# read. ROCm rules assume that AITER is installed.
name: sglang
title: SGLang
version: "1.0.1"
serve:
  command: [sglang, serve, --model-path, "{model}"]
  kv_cache: [--kv-cache-dtype, fp8_e4m3]
  speculation:
    [--speculative-algorithm, EAGLE, --speculative-num-steps, "1", --speculative-eagle-topk, "1",
     --speculative-num-draft-tokens, "2"]
  context: [--context-length, "{context}"]
  tensor_parallel: [--tp-size, "{tp}"]
  expert_parallel: [--tp-size, "{gpus}", --attn-dp-size, "{dp}", --ep-size, "{gpus}"]
  trust_remote_code: [--trust-remote-code]
  fp32: [--dtype, float32]
  listen: [--host, "{host}", --port, "{port}"]
  health: /ready  # /health generates a token.
  bench: [--context-length, "{context}", --disable-radix-cache]
  generator: sglang
  # Without SGLANG_HOST_IP it finds its own address by aiming a socket at a public one.
  private: {SGLANG_HOST_IP: 127.0.0.1, GLOO_SOCKET_IFNAME: lo, NCCL_SOCKET_IFNAME: lo}
  environment:
    gfx942: {SGLANG_USE_AITER: "1"}
    gfx950: {SGLANG_USE_AITER: "1"}

fuses_layers: true
kv_projections: [k, v]
# Read from srt/configs/model_config.py. It takes Qwen3-Next's head for the first block, so that one is not listed.
drafts:
  [deepseek_v3, deepseek_v32, deepseek_v4, glm4_moe, glm4_moe_lite, glm_moe_dsa, mimo_v2_flash, nemotron_h,
   qwen3_5_moe_text, qwen3_5_text]
# Each model's class has its own `load_weights`, and most raise on a KV cache's scales or drop them. These take them.
kv_scales_in:
  [apertus, exaone4, gemma3_text, gemma3/gemma3_text, gemma4_text, gemma4/gemma4_text, llama, llava/llama, llava/mistral,
   minimax_m3_vl,
   minimax_m3_vl/minimax_m3_vl_text, ministral3, mistral, mistral3/ministral3, mistral3/mistral, nemotron_h, phi3]
rejected_schemes:
  # It joins the rows of latent attention's q_a and kv_a. Of two scales for a whole tensor it keeps the first, with no
  # error, and Quark's INT4 has its rows in the other axis.
  "*.q_a_proj": [fp8, "int4_*"]
through_transformers: [ernie4_5, gpt_neox, "idefics3*", ministral, nemotron, seed_oss, smollm3, "smolvlm*"]
unloadable:
  jamba: it has no class for it, and cannot use that of transformers
  llama4_text: its class for the language model alone drops the experts, with no error
  "*/mistral4": it has a class for it only in Mistral's own layout of files
splits_qkv: false
overrides_with_kv_cache: false  # It drops the KV cache's spec only from the patterns, and then refuses the rest.
with_copied_mamba_groups: []  # It asserts that such a model is not quantized.
fp8_groups:
  scale: weight_scale_inv
  mxfp8_as_blocks: true
  # srt/models/llama.py, which loads all of these, renames weight_scale_inv to a name that such layers do not have.
  lost_in: [llama, mistral, ministral3, phi3, internlm3]

rules:  # The first rule that matches decides; no match means unsupported.
  - schemes: [fp8_wo_per_channel, "int8_wo_*", int4_128_fp8]
    support: unsupported
    why: only its loader for compressed-tensors has this scheme

  - schemes: ["*"]
    gpus: [cpu]
    support: unsupported
    why: the CPU build does not load Quark checkpoints

  # FP8. The loader's own check lets gfx90a and gfx1100 through, though they lack the hardware.
  - {schemes: [fp8, ptpc_fp8], gpus: [fp8], support: native}
  - schemes: [fp8, ptpc_fp8]
    support: unsupported
    why: FP8 layers need a GPU with FP8 arithmetic

  # FP8 in blocks and MXFP8, which the Quark loader hands to srt/layers/quantization/fp8.py.
  - {schemes: [fp8_block], gpus: [fp8], support: native}
  - {schemes: [fp8_block], layers: dense, gpus: [sm80], support: weight-only}
  - schemes: [fp8_block]
    support: unsupported
    why: these layers need a GPU with FP8 arithmetic
  - {schemes: [mxfp8], gpus: [gfx950], support: native}
  - schemes: [mxfp8]
    gpus: [gfx942]
    support: unsupported
    why: it loads only by being quantized again to fp8_block
  - schemes: [mxfp8]
    support: unsupported
    why: Quark's MXFP8 runs only on gfx950

  # Integers
  - schemes: [int4_wo_32, int4_wo_64, int4_wo_128]
    layers: dense
    gpus: [rocm]
    support: weight-only
  - schemes: [int4_wo_32, int4_wo_64, int4_wo_128]
    support: unsupported
    why: INT4 loads only in dense layers, and only on ROCm
  - schemes: ["int4_*", "uint4_*"]
    support: unsupported
    why: the only 4-bit integer scheme that loads is symmetric, grouped and weight-only
  - schemes: [int8, ptpc_int8]
    support: unsupported
    why: the Quark loader has no INT8 scheme

  # MX formats and NVFP4
  - schemes: [mxfp4]
    gpus: [cuda]
    support: unsupported
    why: the kernels for Quark's MXFP4 are ROCm only
  - {schemes: [mxfp4], gpus: [mxfp4], support: native}
  - {schemes: [mxfp4], layers: experts, gpus: [gfx942, gfx1100, gfx1201], support: weight-only}
  - schemes: [mxfp4]
    support: unsupported
    why: these layers need a GPU with MXFP4 arithmetic and have no fallback
  - schemes: [mxfp4_fp8]
    layers: experts
    gpus: [gfx950]
    support: unsupported
    why: the kernel always applies gpt-oss's activation, which is wrong for other models
  - schemes: [mxfp4_fp8]
    support: unsupported
    why: only gpt-oss's experts run in this scheme, and only with AITER on gfx950
  - schemes: [mxfp4_weight_only]
    support: unsupported
    why: the Quark loader takes MXFP4 weights only with quantized activations
  - schemes: ["mxfp6_*", mxfp4_mxfp6_e2m3, "amdfp4*"]
    support: unsupported
    why: the Quark loader has no MXFP6 or AMDFP4 scheme
  - schemes: [nvfp4]
    support: unsupported
    why: Quark's NVFP4 loads only by being quantized again to MXFP4, on gfx950

kv_cache:
  - {gpus: [rocm, cuda], support: native}
  - {support: unsupported, why: the CPU build does not load Quark checkpoints}

attention:
  - {support: unsupported, why: attention layers have no place for query or probability scales}
