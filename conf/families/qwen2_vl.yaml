title: Qwen2-VL and Qwen2.5-VL
model_types: [qwen2_5_vl, qwen2_5_vl_text, qwen2_vl, qwen2_vl_text]
extends: llama
projectors: ["*visual.merger.mlp.2"]
