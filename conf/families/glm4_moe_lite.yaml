title: GLM-4.7-Flash
model_types: [glm4_moe_lite]
extends: deepseek_v2
engines:
  sglang:
    also_excluded: {'\.eh_proj$': 're:model[.]decoder[.]'}  # Its name for the MTP block.
