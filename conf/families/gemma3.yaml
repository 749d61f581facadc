title: Gemma 3
model_types: [gemma3_text, gemma3]
extends: gemma2
defaults:
  sliding_window_pattern: 6
  num_attention_heads: 8
  num_key_value_heads: 4
  head_dim: 256
  max_position_embeddings: 131072
  vocab_size: 262208
engines:
  sglang:
    renamed: {'(vision_tower\..*\.self_attn)\.out_proj$': '\1.proj'}
    splits_qkv: true
