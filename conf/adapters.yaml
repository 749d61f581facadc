# What hyperquant knows of peft's LoRA adapters. docs/models.md says what is merged.

# The newest peft whose options are all listed here. A key that is not listed is then a trainer's own, and peft ignores it.
# In an adapter from a later peft it may be a new option, and is refused.
newest_peft: "0.22"

# Options of peft that cannot be merged.
refused_options:
  [alora_invocation_tokens, arrow_config, astra_config, kasa_config, layer_replication, lora_ga_config, megatron_config,
   monteclora_config, use_bdlora, use_qalora, velora_config]

# Options that have no bearing on a merge.
ignored_options:
  - auto_mapping
  - corda_config  # This and the next two count only with their initialisation.
  - eva_config
  - loftq_config
  - fan_in_fan_out  # peft turns it off for every layer but GPT-2's Conv1D, and such models are refused.
  - inference_mode
  - lora_dropout
  - megatron_core
  - merge_weights
  - bias  # The adapter's tensors show these two.
  - lora_bias
  - modules_to_tie
  - qalora_group_size
  - runtime_config
  - target_modules_to_tie

# Values of init_lora_weights, beside true and false.
initialisations:
  leave_the_base: [gaussian, eva, orthogonal, mica, nora]
  # These take a part out of the base, which follows from the base alone. peft does so again at every load.
  repeated: [pissa, olora]

# An adapter names modules as transformers did when it was trained, and a checkpoint as it did when that was saved.
# These regular expressions, applied in order to both, give one spelling. Those of families/_any_model.yaml come after.
spellings:
  '^((model|language_model|backbone)\.)+': ''
  '^vision_tower\.vision_model\.': vision_tower.
  '^embed_out\.': lm_head.
  '\.input_linear\.weight$': .experts.gate_up_proj
  '\.output_linear\.weight$': .experts.down_proj

# The same for one model type. They come first.
spellings_by_model_type:
  phimoe:
    '\.gate\.weight$': .router.weight
  granitemoe: &granite
    '\.shared_mlp\.(in|out)put_linear\.': '.shared_mlp.\1put.'  # Unlike the routed experts', these are plain layers.
  granitemoeshared: *granite
  granitemoehybrid: *granite
  hy_v3:
    '\.shared_mlp\.': .shared_experts.
  kimi_linear: &delta_attention
    '\.forget_gate\.': .
  glm5_next: *delta_attention
  minimax_m3_vl:
    '\.indexer\.(q|k)_': '.index_\1_'
  deepseek_v4:
    '^embed\.': embed_tokens.
    '^head\.': lm_head.
    '\.attn\.': .self_attn.
    '\.ffn\.': .mlp.
    '\.attn_norm\.': .input_layernorm.
    '\.ffn_norm\.': .post_attention_layernorm.
    '\.indexer\.compressor\.': .compressor.indexer.
    '\.indexer\.weights_proj\.': .compressor.indexer.scorer.weights_proj.
    '\.indexer\.wq_b\.': .compressor.indexer.q_b_proj.
    '\.wq_(a|b)\.': '.q_\1_proj.'
    '\.wo_(a|b)\.': '.o_\1_proj.'
    '\.w(kv|gate)\.': '.\1_proj.'
    '\.shared_experts\.w1\.': .shared_experts.gate_proj.
    '\.shared_experts\.w2\.': .shared_experts.down_proj.
    '\.shared_experts\.w3\.': .shared_experts.up_proj.

# transformers' parameters of all experts, in the order in which peft wraps them, with the layers in each one's rows.
fused_experts:
  gate_up_proj: [gate_proj, up_proj]
  up_proj: [up_proj]
  down_proj: [down_proj]

# Their experts are [experts, in, out] in transformers, but do not say so, and peft takes the outputs for the inputs.
experts_taken_for_plain: [llama4, llama4_text]

# Before this version, peft took the inputs of most stacked experts for their outputs. Which it did to a given adapter
# depends on the transformers that it ran with, which an adapter does not record. gpt-oss's differ only in 0.19.0.
experts_as_today_from: "0.19.1"
experts_as_today_before_0_19: [gpt_oss]
