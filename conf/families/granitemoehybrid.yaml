title: Granite 4.0 H
model_types: [granitemoehybrid]
extends: granitemoeshared
parts:
  mixer:
    module: mamba
    norm: input_layernorm
    layers: {in_proj: input, out_proj: output}
    reads: {out_proj: mamba.norm}
engines:
  vllm:
    renamed: {'\.mamba\.': .mixer.}
    no_overrides: ["*.mamba.in_proj", "*.shared_mlp.input_linear"]
    rejected_tensors: ["*.router.weight", "*.experts.*input_zero_point"]
    in_format:
      compressed_tensors: {rejected_expert_schemes: [nvfp4]}  # It does not know the name input_global_scale.
  sglang:
    renamed: {'\.mamba\.': .mixer.}
    splits_qkv: true
    rejected_tensors: ["*.router.weight"]
