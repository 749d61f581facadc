title: DeepSeek V3, DeepSeek R1 and Kimi K2
model_types: [deepseek_v3, kimi_k2]
built_as: {kimi_k2: deepseek_v3}
extends: deepseek_v2
engines:
  sglang:
    also_excluded: {'^(.*)\.eh_proj$': '\1'}  # It leaves the MTP block unquantized if the block's own name is listed.
