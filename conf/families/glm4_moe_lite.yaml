title: GLM-4.7-Flash
model_types: [glm4_moe_lite]
extends: deepseek_v2
