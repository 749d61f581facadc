# A family says what each linear layer of a block does. Smoothing and rotation move factors between a norm and the
# layers that read it, which is sound only if this is right.
title: Llama, Mistral, SmolLM and dense Granite
model_types: [llama, mistral, ministral, ministral3, smollm3, granite]  # config.json's model_type, of the language model.
final_norm: model.norm
checked_on: [HuggingFaceTB/SmolLM2-135M-Instruct]  # The released models that tests run. It is not inherited.
# Other families also have these keys:
#   extends             The family whose keys and parts hold where this file has none of its own.
#   checked_in_vllm     The `depth` of the engine tests, and `why`, if they stop short of log-probabilities: matching,
#                       or none. The tests and `hyperquant list models` both read it. It is not inherited.
#   norm_offset         1 if a norm multiplies by 1 + its weight.
#   no_rotation         Why the residual stream cannot be rotated. no_rotation_with gives it for a key of config.json.
#   not_smoothed        Which layers smoothing leaves out, and why.
#   projectors          The last layers of a vision tower, whose output enters the residual stream.
#   any_language_model  The blocks are those of the family that config.json's text_config names.
#   blocks_sharing_kv   The key of config.json that counts the last blocks, which use the keys and values of earlier ones.
#   cached_norms        Where one vector is both key and value: the norms, inside attention, whose outputs are cached.
#   qkv_in_order        The rows of its one layer for q, k and v are those of q, then of k, then of v.
#   built_as            For a model type that transformers lacks, the one with the same architecture that it has.
# And their parts these:
#   reads               For a layer that does not read the part's norm: the norm that it does read, or null.
#   never_quantized     The layers that always stay as they are.
#   feed                Which rows of the layer in `fed_by` are read: last_rows (the default, which may be all),
#                       last_rows_of_each_head, middle_rows (the second third) or squared_rows (all, through relu2).

parts:  # By role: attention, mixer, mlp, experts, shared_experts or router.
  attention:
    module: self_attn  # Its name inside a block.
    norm: input_layernorm  # Every layer of the part reads it, except the `output` or `down` one, which writes back.
    layers: {q_proj: q, k_proj: k, v_proj: v, o_proj: output}  # Each layer's name, and its projection.
    fed_by: {output: v}  # A factor on a column of the first can be folded into a row of the second.
    fused: [[q, k, v]]  # Engines run these as one layer, so they need one scheme.
  mlp:
    module: mlp
    norm: post_attention_layernorm
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fed_by: {down: up}
    fused: [[gate, up]]
engines:
  sglang:
    renamed: {'^language_model\.model\.': model.}  # Beside a tower, its layers have the names that they have alone.
