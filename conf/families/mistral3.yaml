title: Mistral Small 3 and Ministral 3
model_types: [mistral3]
extends: llama
any_language_model: true
projectors: ["*multi_modal_projector.linear_2"]
