title: Granite 4.0 H
model_types: [granitemoehybrid]
extends: granitemoeshared
not_smoothed: >-
  The router shares its norm with the experts, and must stay as it is. The shared expert and Mamba's out_proj are left
  alone.
parts:
  mixer:
    module: mamba
    norm: input_layernorm
    layers: {in_proj: input, out_proj: output}
engines:
  vllm: {rejected_tensors: ["*.router.weight", "*.experts.*input_zero_point"]}
  sglang: {reads_kv_scales: false, rejected_tensors: ["*.router.weight"]}
