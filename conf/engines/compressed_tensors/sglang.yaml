# What differs from ../sglang.yaml when SGLang loads compressed-tensors.
# Read from srt/layers/quantization/compressed_tensors/ (compressed_tensors.py, utils.py, schemes/).
# As for Quark's format, its loader is tested on each family, and the rules for GPUs were only read.
quantized_head: true
overrides_with_kv_cache: true
fp8_groups: {}
kv_scales_in:
  [apertus, cohere, cohere2, exaone4, gemma2, gemma3_text, gemma3/gemma3_text, gemma4_text, gemma4/gemma4_text, llama,
   llava/llama, llava/mistral, minimax_m2, minimax_m3_vl,
   minimax_m3_vl/minimax_m3_vl_text, ministral3, mistral,
   mistral3/ministral3, mistral3/mistral, nemotron_h, phi3,
   phimoe, qwen3_5_moe_text, qwen3_5_moe/qwen3_5_moe_text, qwen3_5_text, qwen3_5/qwen3_5_text]
rejected_schemes:
  "*.q_a_proj": [fp8, nvfp4]  # It joins this layer with kv_a, and then has room for one scale of their two.
  "*.kv_b_proj": [nvfp4, "mxfp4*", "uint4_*"]  # It unpacks this layer as it loads it, and cannot unpack these.
# It asks the whole config for the experts' `format`, and not their group.
unmixed_expert_schemes: ["int4_wo_*", "uint4_wo_*", "int8_wo_*", int4_128_fp8]
loads_through_transformers: false  # It renames the target `Linear` as if that were a layer's name, and then finds none.
splits_qkv: true
# It tries the target for every layer before the parts of a fused one, so an override must name the fused layer.
fused_names:
  {v: qkv_proj, up: gate_up_proj, kv_a: fused_qkv_a_proj_with_mqa, z: in_proj_qkvz, a: in_proj_ba, index_k: index_qkv_proj}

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
  - {schemes: [mxfp8], support: unsupported, why: "in this format MXFP8 loads only on Intel's GPUs"}

  - {schemes: [fp8_wo_per_channel], layers: dense, gpus: [cuda], support: weight-only}
  - {schemes: [fp8_wo_per_channel], support: unsupported, why: "only dense layers have this kernel, and only on NVIDIA's GPUs"}

  # Integers
  - {schemes: ["int8_wo_*"], gpus: [cuda], support: weight-only}
  - {schemes: ["int8_wo_*"], support: unsupported, why: "its kernels are for NVIDIA's GPUs"}
  - {schemes: [int4_128_fp8], layers: experts, gpus: [sm90], support: native}
  - {schemes: [int4_128_fp8], support: unsupported, why: its only kernel is for experts on sm90}
  - {schemes: [int8], support: unsupported, why: "the INT8 layer rounds each token by itself, whatever the config says"}
  - {schemes: [ptpc_int8], layers: dense, gpus: [sm80, sm89, sm90], support: native}
  - schemes: [ptpc_int8]
    support: unsupported
    why: INT8 runs only in dense layers, from sm80 to sm90
  - {schemes: ["uint4_wo_*"], layers: experts, support: unsupported, why: the loader misreads experts' zero points}
  - {schemes: ["int4_wo_*", "uint4_wo_*"], gpus: [cuda], support: weight-only}
  - {schemes: [int4_wo_32, int4_wo_64, int4_wo_128], layers: experts, support: weight-only}
  - schemes: ["int4_wo_*", "uint4_wo_*"]
    support: unsupported
    why: on ROCm only experts load in INT4, and only in symmetric groups

  # 4-bit floats. MXFP4 always runs with 16-bit activations.
  - schemes: [mxfp4, mxfp4_weight_only]
    layers: experts
    support: unsupported
    why: most families' loaders drop this format's MXFP4 experts, or raise on them
  - {schemes: [nvfp4], gpus: [nvfp4], support: native}
  - {schemes: [nvfp4, mxfp4, mxfp4_weight_only], gpus: [cuda], support: weight-only}
  - schemes: [nvfp4, mxfp4, mxfp4_weight_only]
    support: unsupported
    why: the loader has only NVIDIA's kernels for 4-bit floats

kv_cache:
  - {gpus: [rocm, cuda], support: native}
  - {support: unsupported, why: the CPU build is not known to read these scales}

attention: []
