title: Kimi K2.5
model_types: [kimi_k25]
extends: deepseek_v3
any_language_model: true
projectors: ["*mm_projector.proj.2"]
