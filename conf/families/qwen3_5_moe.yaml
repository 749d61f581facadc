title: Qwen3.5 MoE
model_types: [qwen3_5_moe, qwen3_5_moe_text]
extends: qwen3_next
projectors: ["*visual.merger.linear_fc2"]
parts:
  mixer:
    module: linear_attn
    norm: input_layernorm
    layers: {in_proj_qkv: input, in_proj_z: z, in_proj_b: b, in_proj_a: a, out_proj: output}
    fused: [[input, z], [b, a]]
engines:
  atom:
    # It translates the names in `exclude`, and not those of the overrides.
    renamed: {'^model\.language_model\.': language_model.model., '^mtp\.layers\.0\.': 'mtp.layers.{second_number}.'}
  sglang:
    splits_qkv: true
    no_exclusions: ["model.*.experts.*"]  # Once it has seen one block's experts stacked, it drops those that are not.
    in_format:
      compressed_tensors: {rejected_shared_experts: [in another scheme]}  # It fuses them on ROCm.
