title: Qwen2, Qwen2.5 and Qwen3
model_types: [qwen2, qwen3]
extends: llama
engines:
  # It splits Qwen2's q, k and v but not Qwen3's, for which exports carry both names.
  sglang: {splits_qkv: true}
