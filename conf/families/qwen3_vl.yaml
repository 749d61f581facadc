title: Qwen3-VL
model_types: [qwen3_vl, qwen3_vl_text]
extends: llama
# Features from within the tower are added to the first blocks' outputs, through mergers of their own.
projectors: ["*visual.*merger*.linear_fc2"]
engines:
  sglang:
    # It renames the config's entries to names that its layers do not have, but leaves a regular expression as it is.
    no_overrides: ["*"]
    also_excluded:
      '^model\.(?:language_model\.)?(layers\.\d+\.\w+\.\w+_proj)$': 're:model[.](language_model[.])?\1$'
      '^model\.(?:language_model\.)?(layers\.\d+\.\w+)\.v_proj$': 're:model[.](language_model[.])?\1[.]qkv_proj$'
