title: Gemma
model_types: [gemma]
extends: llama
norm_offset: 1
