title: LLaVA and Pixtral
model_types: [llava]
extends: llama
any_language_model: true
projectors: ["*multi_modal_projector.linear_2"]
engines:
  sglang:
    renamed: {'(vision_tower\..*\.(self_attn|attention))\.(out|o)_proj$': '\1.proj'}
