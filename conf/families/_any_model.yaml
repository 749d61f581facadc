# What holds for the names of any model, and the guesses for a layer that no family's file lists.
# Each other file here whose name does not start with _ is one family. llama.yaml explains the keys.

# Regular expressions, searched for in a tensor's or a module's name.
patterns:
  block: '^((?:.*?\.)?(?:layers|h|blocks))\.(\d+)\.'
  # What comes before a part's name, in a block or in a draft head.
  before_a_part: '^(?:.*?\.)?(?:layers|h|blocks|mtp\w*)\.\d+\.(?:transformer_layer\.|mtp_block\.)?'
  other_stack: 'vis(ion|ual)|audio|mtp'  # Blocks that are not the language model's.
  embedding: '(^|\.)(\w*embed(?!_out|\w*proj)\w*|wte|wpe)\.weight$'
  head: '^(?!.*mtp)(.*\.)?(lm_head|embed_out|output_layer)$|^head$'
  positions: 'position|(^|[._])pos[._]|(^|\.)wpe\.'  # A table with a row for each position, and not for each token.
  other_head: '(^|\.)(score|classifier|v_head|value_head|reward_head|reward_model|regression_\w+|qa_outputs)\.'
  text_generator: '(ForCausalLM|LMHeadModel|ForConditionalGeneration)(V\d)?$'  # In config.json's `architectures`.
  expert: '^(.*\.experts)\.(\d+)\.(\w+)$'
  stack: '\.experts\.|\.moe\.\w+_proj'  # With three axes, such a tensor holds a matrix for each expert.
  tower: 'vis(ion|ual)|audio|image|speech|projector|connector'  # A part that reads something other than text.
  draft: '(^|\.)mtp'  # A head for multi-token prediction.
  weights: '(weight|weight_packed|_proj|_blocks)$'  # What holds a layer's matrix, quantized or not.
  adapter: '\.lora_(A|B|embedding_A)\b'
  prediction_block: '\.(eh_proj|enorm|hnorm)\.'  # A block with such a tensor is a multi-token-prediction head.
  state: '\.A_log$'  # A block with this tensor keeps a state of fixed size, and no KV cache.
  conv1d: 'attn\.c_attn\.weight$'  # GPT-2 stores its matrices transposed.

# The keys of config.json that a plan reckons with, each with a limit far beyond any model's.
largest_sizes:
  {num_hidden_layers: 10000, n_layer: 10000, num_layers: 10000, num_nextn_predict_layers: 10000, num_mtp_modules: 10000,
   num_mtp_layers: 10000, mtp_num_hidden_layers: 10000, num_kv_shared_layers: 10000, num_attention_heads: 100000,
   num_key_value_heads: 100000, hidden_size: 1000000, head_dim: 1000000, kv_lora_rank: 1000000,
   qk_rope_head_dim: 1000000, num_experts_per_tok: 1000000, vocab_size: 100000000, sliding_window: 10000000000,
   max_position_embeddings: 10000000000}

# The keys of config.json that may say how many experts each token goes to.
experts_per_token: [num_experts_per_tok, num_experts_per_token, experts_per_token, top_k_experts, moe_topk, moe_k]

# The keys that may count a block's routed experts.
expert_count: [n_routed_experts, num_local_experts, num_experts, moe_num_experts]

# The types of language model whose layers' shapes take more than model/from_config.py knows.
not_from_a_config: [falcon_h1, gemma4, gemma4_text, glm5_next, glm5_next_text, jamba, lfm2, lfm2_moe]

# Checkpoints, transformers and Quark spell some names differently. Families' files use the spelling on the right.
spellings:
  '\.block_sparse_moe\.': .mlp.
  '\.router\.layer': .router
  '(?<=\d\.)w1\b': gate_proj
  '(?<=\d\.)w2\b': down_proj
  '(?<=\d\.)w3\b': up_proj

# Tensors that hold one matrix for every expert, by the end of their name, with the layers in each matrix's rows.
# Where a family lists the matrix itself among its experts' layers, it stays whole.
stacked_experts:
  experts.gate_up_proj: [gate_proj, up_proj]
  experts.up_proj: [up_proj]
  experts.down_proj: [down_proj]
  input_linear.weight: [gate_proj, up_proj]
  output_linear.weight: [down_proj]

# The names that most of transformers' models use. They also name the layers of a source that has none of its own.
usual_modules: {embedding: model.embed_tokens, head: lm_head, blocks: model.layers}
usual_parts:
  attention:
    module: self_attn
    layers: {q_proj: q, k_proj: k, v_proj: v, qkv_proj: qkv, o_proj: output}
    fused: [[q, k, v]]
  mixer:
    module: mamba
    layers: {in_proj: input, out_proj: output}
  mlp: &mlp
    module: mlp
    layers: {gate_proj: gate, up_proj: up, gate_up_proj: gate_up, down_proj: down}
    fused: [[gate, up]]
  experts: {<<: *mlp, module: mlp.experts.*}
  shared_experts: {<<: *mlp, module: mlp.shared_expert}
  router:
    module: mlp
    layers: {router: router, shared_expert_gate: shared_router}

guesses:
  # The first of these regular expressions that is found in a layer's name gives its role. With none, it is the MLP's.
  roles:
    experts: '\.experts\.\*\.\w+$'
    router: '\.(router(\.proj)?|gate|shared_expert_gate)$'
    shared_experts: 'shared_(expert|mlp).*\.'
    attention: '(attn|attention).*\.'
    mixer: '(mamba|mixer).*\.'
  # The last word of its name gives its projection.
  projections:
    q: [q_proj]
    k: [k_proj]
    v: [v_proj]
    qkv: [qkv_proj, query_key_value, Wqkv, wqkv, W_pack]
    q_a: [q_a_proj]
    q_b: [q_b_proj]
    kv_a: [kv_a_proj_with_mqa]
    kv_b: [kv_b_proj]
    output: [o_proj, out_proj, dense, c_proj]
    gate: [gate_proj]
    up: [up_proj]
    gate_up: [gate_up_proj]
    down: [down_proj, output_linear, w2, fc2, dense_4h_to_h]
  fused: [[q, k, v], [gate, up], [q_a, kv_a]]
