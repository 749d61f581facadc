title: Mistral Small 3 and Ministral 3
model_types: [mistral3]
extends: llama
any_language_model: true
projectors: ["*multi_modal_projector.linear_2"]
engines:
  sglang:
    renamed: {'(vision_tower\..*\.attention)\.o_proj$': '\1.proj'}
