title: DeepSeek V3, DeepSeek R1 and Kimi K2
model_types: [deepseek_v3, kimi_k2]
extends: deepseek_v2
