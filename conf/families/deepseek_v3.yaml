title: DeepSeek V3, DeepSeek R1 and Kimi K2
model_types: [deepseek_v3, kimi_k2]
built_as: {kimi_k2: deepseek_v3}
extends: deepseek_v2
engines:
  sglang:
    draft_module: model.decoder
    renamed: {'\.decoder\.eh_proj$': .eh_proj}
    rejected_shared_experts: [partly excluded, quantized alone]  # It fuses them where there are 256 routed ones.
    also_excluded: {'^(.*)\.eh_proj$': '\1'}  # It leaves the MTP block unquantized if the block's own name is listed.
    in_format:
      compressed_tensors:
        rejected_shared_experts: [in another scheme]
        also_excluded: {'\.eh_proj$': 're:model[.]decoder[.]'}  # Its name for the MTP block.
