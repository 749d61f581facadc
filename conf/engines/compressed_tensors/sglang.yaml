# What differs from ../sglang.yaml when SGLang loads compressed-tensors.
# Read from srt/layers/quantization/compressed_tensors/ (compressed_tensors.py, utils.py, schemes/). No rule was run.
quantized_head: true
overrides_with_kv_cache: true
fp8_groups: {}
splits_qkv: true
# It tries the target for every layer before the parts of a fused one, so an override must name the fused layer.
fused_names: {v: qkv_proj, up: gate_up_proj, kv_a: fused_qkv_a_proj_with_mqa, z: in_proj_qkvz, a: in_proj_ba}

rules:
  - {schemes: [ptpc_fp8, ptpc_int8], layers: dense, gpus: [cpu], support: weight-only, why: it needs AMX}
  - {gpus: [cpu], support: unsupported, why: the CPU build takes only dense layers with 8-bit weights}
  - {gpus: [sm75], support: unsupported, why: the loader asks for sm80 or later}

  # FP8
  - {schemes: [fp8, ptpc_fp8, fp8_block], gpus: [fp8], support: native}
  - {schemes: [fp8, ptpc_fp8], layers: dense, gpus: [cuda], support: weight-only}
  - schemes: [fp8, ptpc_fp8, fp8_block]
    support: unsupported
    why: these layers need a GPU with FP8 arithmetic
  - {schemes: [mxfp8], layers: dense, gpus: [sm100], support: native}
  - {schemes: [mxfp8], support: unsupported, why: "MXFP8 loads only in dense layers, from sm100 on"}

  # Integers
  - {schemes: [int8], support: unsupported, why: "the INT8 layer rounds each token by itself, whatever the config says"}
  - {schemes: [ptpc_int8], layers: dense, gpus: [sm80, sm89, sm90], support: native}
  - schemes: [ptpc_int8]
    support: unsupported
    why: INT8 runs only in dense layers, from sm80 to sm90
  - {schemes: ["int4_wo_*", "uint4_wo_*"], gpus: [cuda], support: weight-only}
  - {schemes: [int4_wo_32, int4_wo_64, int4_wo_128], layers: experts, support: weight-only}
  - schemes: ["int4_wo_*", "uint4_wo_*"]
    support: unsupported
    why: on ROCm only experts load in INT4, and only in symmetric groups

  # 4-bit floats. MXFP4 always runs with 16-bit activations.
  - {schemes: [nvfp4], gpus: [nvfp4], support: native}
  - {schemes: [nvfp4, mxfp4, mxfp4_weight_only], gpus: [cuda], support: weight-only}
  - schemes: [nvfp4, mxfp4, mxfp4_weight_only]
    support: unsupported
    why: the loader has only NVIDIA's kernels for 4-bit floats

kv_cache:
  - {gpus: [rocm, cuda], support: native}
  - {support: unsupported, why: the CPU build is not known to read these scales}

attention: []
