# What differs from ../vllm.yaml when vLLM loads compressed-tensors.
# Read from model_executor/layers/quantization/compressed_tensors/ (compressed_tensors.py, utils.py, schemes/,
# compressed_tensors_moe/) and model_executor/kernels/linear/. A 0.32 CPU build has loaded each scheme, and has run
# ptpc_fp8 in dense layers. No GPU rule was run.
quantized_head: true
reordered_groups: false
without_family_facts: [no_overrides, no_exclusions]  # This loader finds each layer under its own name.

rules:
  # FP8. Below compute capability 8.9, dense layers go to Marlin, for which ROCm and a CPU have no counterpart.
  - {schemes: [fp8, ptpc_fp8, fp8_block], gpus: [fp8], support: native}
  - {schemes: [fp8, ptpc_fp8, fp8_block], gpus: [cuda], support: weight-only}
  - {schemes: [ptpc_fp8], layers: dense, gpus: [cpu], support: weight-only, inputs_as: ptpc_fp8}
  - {schemes: [fp8_block], layers: dense, gpus: [cpu], support: weight-only, inputs_as: fp8_block, why: it needs AMX}
  - schemes: [fp8, ptpc_fp8, fp8_block]
    gpus: [cpu]
    support: unsupported
    why: the only FP8 that runs on any CPU is ptpc_fp8 in dense layers
  - schemes: [fp8, ptpc_fp8, fp8_block]
    layers: experts
    support: emulated
    why: this GPU has no FP8 arithmetic, so Triton converts the values in software
  - schemes: [fp8, ptpc_fp8, fp8_block]
    support: unsupported
    why: on ROCm, dense FP8 layers need a GPU with FP8 arithmetic

  # INT8
  - schemes: [int8, ptpc_int8]
    layers: dense
    gpus: [nvfp4]  # Stands for NVIDIA's sm100 and later.
    support: unsupported
    why: the default CUTLASS kernel refuses INT8 from sm100 on
  - {schemes: [int8, ptpc_int8], layers: dense, support: native}
  - {schemes: [ptpc_int8], gpus: [rocm, cuda], support: native}
  - {schemes: [ptpc_int8], support: unsupported, why: INT8 experts on a CPU need either AMX or zentorch}
  - {schemes: [int8], support: unsupported, why: the loader takes INT8 experts only with per-token activations}

  # 8-bit weights alone
  - {schemes: [fp8_wo_per_channel], layers: dense, gpus: [cuda], support: weight-only}
  - {schemes: [fp8_wo_per_channel], support: unsupported, why: "only dense layers have this kernel, and only on NVIDIA's GPUs"}
  - {schemes: ["int8_wo_*"], gpus: [cuda], support: weight-only}
  - schemes: [int8_wo_128]
    layers: dense
    gpus: [rocm]
    support: weight-only
    why: it needs the package conch-triton-kernels, or else --dtype float16
  - {schemes: [int8_wo_128], gpus: [rocm], support: weight-only}
  - {schemes: ["int8_wo_*"], support: unsupported, why: "on ROCm only int8_wo_128 has a kernel, and on a CPU neither has"}

  # INT4
  - {schemes: [int4_128_fp8], gpus: [sm90], support: native, why: the kernel rounds the weights' scales to FP8 too}
  - {schemes: [int4_128_fp8], support: unsupported, why: its only kernel is for sm90}
  - {schemes: ["int4_wo_*", "uint4_wo_*"], gpus: [cuda], support: weight-only}
  - {schemes: ["int4_wo_*", "uint4_wo_*"], layers: dense, gpus: [rocm], support: weight-only}
  - schemes: [int4_wo_per_channel, uint4_wo_per_channel]
    support: unsupported
    why: the kernels for these layers take 4-bit integers only in groups
  - {schemes: ["int4_wo_*", "uint4_wo_*"], gpus: [rocm], support: weight-only}
  - {schemes: ["int4_wo_*", "uint4_wo_*"], layers: dense, support: weight-only, why: it needs AVX-512}
  - {schemes: ["int4_wo_*", "uint4_wo_*"], support: unsupported, why: no kernel for 4-bit experts runs on every CPU}

  # MX formats and NVFP4
  - schemes: [mxfp8, mxfp4, mxfp4_weight_only, nvfp4]
    gpus: [cpu]
    support: unsupported
    why: there is no general CPU kernel for floats in small groups

  - {schemes: [mxfp8], gpus: [gfx950, sm100], support: native}
  - {schemes: [mxfp8], gpus: [cuda], support: weight-only}
  - schemes: [mxfp8]
    support: emulated
    why: this GPU has no MXFP8 arithmetic, so the weights are widened to BF16

  - {schemes: [mxfp4, mxfp4_weight_only], gpus: [sm75], support: unsupported, why: the loader asks for sm80 or later}
  # On ROCm, experts in MXFP4 and dense layers in mxfp4_weight_only load from vLLM 0.36 on.
  - {schemes: [mxfp4], gpus: [mxfp4], support: native}
  - {schemes: [mxfp4_weight_only], layers: experts, gpus: [gfx950], support: weight-only, inputs_as: mxfp8}
  - {schemes: [mxfp4_weight_only], layers: experts, gpus: [gfx942], support: weight-only}
  - schemes: [mxfp4_weight_only]
    layers: dense
    gpus: [mxfp4]
    support: unsupported
    why: the loader would round the activations to MXFP4 too, whatever the config says
  - {schemes: [mxfp4, mxfp4_weight_only], gpus: [cuda], support: weight-only}
  - schemes: [mxfp4, mxfp4_weight_only]
    support: emulated
    why: this GPU has no MXFP4 arithmetic, so weights are dequantized at every step

  - {schemes: [nvfp4], gpus: [nvfp4], support: native}
  - {schemes: [nvfp4], gpus: [cuda], support: weight-only}
  - schemes: [nvfp4]
    support: emulated
    why: ROCm has no NVFP4 kernel, so weights are dequantized at every step

attention: []
online_rotation: []
