title: Qwen2-VL and Qwen2.5-VL
model_types: [qwen2_5_vl, qwen2_5_vl_text, qwen2_vl, qwen2_vl_text]
extends: llama
projectors: ["*visual.merger.mlp.2"]
engines:
  sglang:
    # It renames the config's entries to names that its layers do not have, but leaves a regular expression as it is.
    no_overrides: ["*"]
    also_excluded:
      '^model\.(?:language_model\.)?(layers\.\d+\.\w+\.\w+_proj)$': 're:model[.](language_model[.])?\1$'
      '^model\.(?:language_model\.)?(layers\.\d+\.\w+)\.v_proj$': 're:model[.](language_model[.])?\1[.]qkv_proj$'
