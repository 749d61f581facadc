title: Mistral Small 4
model_types: [mistral4]
extends: deepseek_v2
