title: GLM-5
model_types: [glm_moe_dsa]
extends: deepseek_v32
