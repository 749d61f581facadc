title: Qwen3-VL MoE
model_types: [qwen3_vl_moe, qwen3_vl_moe_text]
extends: mixtral
projectors: ["*visual.*merger*.linear_fc2"]
