title: Qwen3.5
model_types: [qwen3_5, qwen3_5_text]
extends: llama
norm_offset: 1
projectors: ["*visual.merger.linear_fc2"]
not_smoothed: >-
  In linear attention all heads share the gains of the norm before out_proj, so a channel has no gain of its own.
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
  sglang: {splits_qkv: true}
