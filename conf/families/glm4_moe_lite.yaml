title: GLM-4.7-Flash
model_types: [glm4_moe_lite]
extends: deepseek_v2
engines:
  sglang:
    draft_module: model.decoder
    rejected_shared_experts: [partly excluded, quantized alone]
    also_excluded: {'\.eh_proj$': 're:model[.]decoder[.]'}  # Its name for the MTP block.
    in_format:
      compressed_tensors: {rejected_shared_experts: [in another scheme]}
