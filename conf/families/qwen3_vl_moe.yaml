title: Qwen3-VL MoE
model_types: [qwen3_vl_moe, qwen3_vl_moe_text]
extends: mixtral
projectors: ["*visual.*merger*.linear_fc2"]
engines:
  vllm: {no_input_rotation: ["*.mlp.gate_proj", "*.mlp.up_proj"]}  # As for Qwen3 MoE.
