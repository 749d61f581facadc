title: Qwen2, Qwen2.5 and Qwen3
model_types: [qwen2, qwen3]
extends: llama
engines:
  # It drops the scales in silence. It splits Qwen2's q, k and v but not Qwen3's, for which exports carry both names.
  sglang: {reads_kv_scales: false, splits_qkv: true}
