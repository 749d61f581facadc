title: Qwen2, Qwen2.5 and Qwen3
model_types: [qwen2, qwen3]
extends: llama
engines:
  sglang: {reads_kv_scales: false}  # It drops them in silence.
