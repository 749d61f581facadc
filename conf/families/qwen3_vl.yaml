title: Qwen3-VL
model_types: [qwen3_vl, qwen3_vl_text]
extends: llama
# Features from within the tower are added to the first blocks' outputs, through mergers of their own.
projectors: ["*visual.*merger*.linear_fc2"]
