# Read from model_executor/layers/quantization/quark/ (quark.py, quark_moe.py, schemes/),
# model_executor/kernels/linear/, model_executor/layers/fused_moe/ (oracle/, experts/),
# model_executor/layers/quantization/kv_cache.py, v1/attention/backends/ and platforms/rocm.py.
# The rules for dense layers on a CPU follow runs of a 0.32 CPU build. No GPU rule was run.
# ROCm rules assume that AITER and amd-quark are installed and that VLLM_ROCM_USE_AITER=1.
name: vllm
title: vLLM
version: "0.35.0"
serve:
  command: [vllm, serve, "{model}"]
  kv_cache: [--kv-cache-dtype, fp8]
  speculation: [--speculative-config, '{{"method":"mtp","num_speculative_tokens":1}}']
  context: [--max-model-len, "{context}"]
  tensor_parallel: [--tensor-parallel-size, "{tp}"]
  expert_parallel: [--tensor-parallel-size, "{tp}", --data-parallel-size, "{dp}", --enable-expert-parallel]
  trust_remote_code: [--trust-remote-code]
  text_only: [--language-model-only]
  fp32: [--dtype, float32]
  listen: [--host, "{host}", --port, "{port}"]
  bench: [--max-model-len, "{context}", --no-enable-prefix-caching]
  generator: vllm
  private:
    {VLLM_NO_USAGE_STATS: "1", DO_NOT_TRACK: "1", VLLM_HOST_IP: 127.0.0.1, VLLM_LOOPBACK_IP: 127.0.0.1, GLOO_SOCKET_IFNAME: lo}
  environment:
    gfx942: {VLLM_ROCM_USE_AITER: "1"}
    gfx950: {VLLM_ROCM_USE_AITER: "1"}

fuses_layers: true
kv_projections: [k, v]
drafts:  # Read from config/speculative.py.
  [deepseek_v3, deepseek_v32, deepseek_v4, ernie4_5_moe, glm4_moe, glm4_moe_lite, glm_moe_dsa, mimo_v2_flash,
   minimax_m3_vl, minimax_m3_vl_text, nemotron_h, qwen3_5_moe_text, qwen3_5_text, qwen3_next]
# Its loader then cuts the weights and the scales by rows, so both need a row for each output.
with_copied_mamba_groups: [ptpc_fp8, ptpc_int8, mxfp4, mxfp4_weight_only, mxfp4_mxfp6_e2m3, "mxfp6_*", mxfp8, nvfp4]

rules:  # The first rule that matches decides; no match means unsupported.
  - schemes: [fp8_wo_per_channel, "int8_wo_*", int4_128_fp8]
    support: unsupported
    why: only its loader for compressed-tensors has this scheme

  # FP8
  - {schemes: [fp8, ptpc_fp8], gpus: [fp8], support: native}
  - schemes: [ptpc_fp8]
    layers: dense
    gpus: [cpu]
    support: weight-only  # PyTorch widens the values to multiply them.
    inputs_as: ptpc_fp8
  - schemes: [fp8, ptpc_fp8]
    gpus: [cpu]
    support: unsupported
    why: the only FP8 that runs on a CPU is ptpc_fp8 in dense layers
  - {schemes: [fp8, ptpc_fp8], layers: experts, gpus: [cuda], support: weight-only}
  - schemes: [fp8, ptpc_fp8]
    layers: experts
    gpus: [rocm]
    support: emulated
    why: this GPU has no FP8 arithmetic, so Triton converts the values in software
  - schemes: [fp8, ptpc_fp8]
    support: unsupported
    why: dense FP8 layers need a GPU with FP8 arithmetic

  # FP8 in blocks. The loader asks dense layers for compute capability 8.9, so Marlin serves only experts.
  - {schemes: [fp8_block], gpus: [fp8], support: native}
  - schemes: [fp8_block]
    layers: dense
    gpus: [cpu]
    support: weight-only
    inputs_as: fp8_block
    why: it needs AMX, and in vLLM 0.32 it fails on a layer that has a bias
  - {schemes: [fp8_block], layers: experts, gpus: [cuda], support: weight-only}
  - schemes: [fp8_block]
    layers: experts
    gpus: [rocm]
    support: emulated
    why: this GPU has no FP8 arithmetic, so Triton converts the values in software
  - schemes: [fp8_block]
    support: unsupported
    why: these layers need a GPU with FP8 arithmetic

  # MXFP8. Its experts load from 0.33 on. On gfx950, a layer whose input does not divide by 128 may be held in BF16.
  - {schemes: [mxfp8], gpus: [gfx950, sm100], support: native}
  - {schemes: [mxfp8], gpus: [cuda], support: weight-only}
  - schemes: [mxfp8]
    gpus: [rocm]
    support: emulated
    why: this GPU has no MXFP8 arithmetic, so the weights are widened to BF16
  - schemes: [mxfp8]
    support: unsupported
    why: there is no CPU kernel for MXFP8

  # INT8
  - schemes: [int8, ptpc_int8]
    layers: dense
    gpus: [nvfp4]  # Stands for NVIDIA's sm100 and later.
    support: unsupported
    why: the default CUTLASS kernel refuses INT8 from sm100 on
  - {schemes: [int8, ptpc_int8], layers: dense, support: native}
  - {schemes: [int8, ptpc_int8], layers: experts, gpus: [rocm, cuda], support: native}
  - schemes: [int8, ptpc_int8]
    support: unsupported
    why: INT8 experts on a CPU need per-token activations and either AMX or zentorch

  # INT4
  - schemes: [int4_wo_per_channel, uint4_wo_per_channel]
    support: unsupported
    why: the loader takes 4-bit integer weights only in groups
  - {schemes: ["int4_wo_*", "uint4_wo_*"], layers: dense, gpus: [cpu], support: weight-only, why: it needs AVX-512}
  - {schemes: ["int4_wo_*", "uint4_wo_*"], layers: dense, support: weight-only}
  - {schemes: [int4_wo_32], layers: experts, gpus: [gfx942], support: weight-only}  # AiterInt4Experts, in 0.36.
  - schemes: ["int4_wo_*", "uint4_wo_*"]
    layers: experts
    gpus: [gfx942]
    support: weight-only
    why: AITER's kernel takes only int4_wo_32, so these experts get Triton's
  - {schemes: ["int4_wo_*", "uint4_wo_*"], layers: experts, gpus: [rocm, cuda], support: weight-only}
  - schemes: ["int4_wo_*", "uint4_wo_*"]
    support: unsupported
    why: the CPU kernels for 4-bit experts do not take Quark checkpoints
  - schemes: [int4_wa_64]
    support: unsupported
    why: the loader has no scheme with 4-bit integer activations
  - {schemes: [int4_fp8], layers: experts, gpus: [gfx942, gfx950], support: native}
  - schemes: [int4_fp8]
    support: unsupported
    why: only experts load in this scheme, and only with AITER on gfx942 or gfx950

  # MX formats and NVFP4
  - schemes: ["mxfp*", nvfp4]
    gpus: [cpu]
    support: unsupported
    why: there is no general CPU kernel for 4-bit or 6-bit floats

  - {schemes: [mxfp4], gpus: [mxfp4], support: native}
  - {schemes: [mxfp4], layers: dense, gpus: [cuda], support: weight-only}
  - schemes: [mxfp4]
    layers: experts
    gpus: [cuda]
    support: weight-only
    why: it needs --moe-backend marlin, without which simulation is chosen where amd-quark is installed
    flags: [--moe-backend, marlin]
  - schemes: [mxfp4]
    support: emulated
    why: this GPU has no MXFP4 arithmetic, so weights are dequantized at every step

  - schemes: [mxfp4_fp8]
    layers: experts
    gpus: [gfx950]
    support: emulated
    why: the kernel takes only gpt-oss's activation, so other models' experts are dequantized at every step
  - {schemes: [mxfp4_fp8], gpus: [gfx950], support: native}
  - schemes: [mxfp4_fp8]
    support: emulated
    why: the kernel needs gfx950, and elsewhere weights are dequantized at every step

  - {schemes: [mxfp4_weight_only], gpus: [cuda], support: weight-only}
  - {schemes: [mxfp4_weight_only], layers: experts, gpus: [gfx950], support: weight-only, inputs_as: mxfp8}
  - {schemes: [mxfp4_weight_only], layers: experts, gpus: [gfx942], support: weight-only}
  - schemes: [mxfp4_weight_only]
    support: emulated
    why: no ROCm kernel pairs these MXFP4 weights with 16-bit activations

  # Humming keeps the weights packed and runs the activations at 16 or 8 bits instead of 6.
  - {schemes: ["mxfp6_*", mxfp4_mxfp6_e2m3], layers: dense, gpus: [cuda], support: weight-only}
  - schemes: ["mxfp6_*", mxfp4_mxfp6_e2m3]
    support: emulated
    why: there is no MXFP6 kernel for these layers, so weights are dequantized at every step

  - {schemes: [nvfp4], gpus: [nvfp4], support: native}
  - {schemes: [nvfp4], gpus: [cuda], support: weight-only}
  - schemes: [nvfp4]
    support: emulated
    why: ROCm has no NVFP4 kernel, so weights are dequantized at every step

  - schemes: ["amdfp4*"]
    support: unsupported
    why: the loader has no scheme for AMDFP4

kv_cache:  # The scales apply only with --kv-cache-dtype fp8.
  - gpus: [sm75]
    support: unsupported
    why: no attention backend takes an FP8 cache below sm80
  - {gpus: [rocm, cuda], support: native}
  - {gpus: [cpu], support: native, why: needs AVX-512 or AMX and a head size that divides by 32}

attention:  # Loads only together with the FP8 KV cache. No backend reads prob_output_scale.
  - {gpus: [sm90, sm100], support: native}
  - gpus: [fp8]
    support: native
    why: the default backend keeps queries at 16 bits, so pass --attention-backend TRITON_ATTN
    flags: [--attention-backend, TRITON_ATTN]
  - support: unsupported
    why: FP8 attention needs a GPU with FP8 arithmetic

online_rotation:  # Read from quark.py and quantization/input_hadamard.py. It takes dense layers with MXFP4 weights.
  - {gpus: [gfx950], support: native, why: the export needs vLLM 0.34 or later and an AITER that has the fused rotation}
  - {gpus: [rocm, cuda], support: native, why: the export needs vLLM 0.34 or later}
  - {support: unsupported, why: there is no CPU kernel for MXFP4}
