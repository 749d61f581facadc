title: ERNIE 4.5 MoE
model_types: [ernie4_5_moe]
extends: glm4_moe
