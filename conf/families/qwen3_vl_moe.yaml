title: Qwen3-VL MoE
model_types: [qwen3_vl_moe, qwen3_vl_moe_text]
extends: mixtral
projectors: ["*visual.*merger*.linear_fc2"]
engines:
  vllm: {no_input_rotation: ["*.mlp.gate_proj", "*.mlp.up_proj"]}  # As for Qwen3 MoE.
  sglang:
    # It renames the config's entries to names that its layers do not have, but leaves a regular expression as it is.
    no_overrides: ["*"]
    also_excluded:
      '^model\.(?:language_model\.)?(layers\.\d+\.\w+\.\w+_proj)$': 're:model[.](language_model[.])?\1$'
      '^model\.(?:language_model\.)?(layers\.\d+\.\w+)\.v_proj$': 're:model[.](language_model[.])?\1[.]qkv_proj$'
    no_exclusions: ["*.experts.*"]  # Once it has seen one block's experts stacked, it drops those that are not.
