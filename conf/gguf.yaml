# What hyperquant knows of llama.cpp's types and names. Read from its src/llama-quant.cpp and gguf-py.

# What `hyperquant setup llamacpp` fetches. conda-forge has the programs, but not the converter.
setup:
  conda: llama.cpp>=9222
  sdist: {name: llama-cpp-python, version: 0.3.38, sha256: 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f}
  # The model types whose head for multi-token prediction this converter insists on, and these programs cannot load.
  unloadable: [qwen3_next]

# A tensor type's bits a weight, the weights in one of its blocks, and what a row that they do not divide gets.
tensor_types:
  F32: {bits: 32}
  F16: {bits: 16}
  BF16: {bits: 16}
  Q8_0: {bits: 8.5, block: 32}
  Q5_1: {bits: 6, block: 32}
  Q5_0: {bits: 5.5, block: 32}
  Q4_1: {bits: 5, block: 32}
  Q4_0: {bits: 4.5, block: 32}
  IQ4_NL: {bits: 4.5, block: 32}
  MXFP4: {bits: 4.25, block: 32}
  Q1_0: {bits: 1.125, block: 128, fallback: refused}
  Q6_K: {bits: 6.5625, block: 256, fallback: Q8_0}
  Q5_K: {bits: 5.5, block: 256, fallback: Q5_1}
  Q4_K: {bits: 4.5, block: 256, fallback: Q5_0}
  Q3_K: {bits: 3.4375, block: 256, fallback: Q4_0}
  Q2_K: {bits: 2.625, block: 256, fallback: Q4_0}
  TQ2_0: {bits: 2.0625, block: 256, fallback: Q4_0}
  TQ1_0: {bits: 1.6875, block: 256, fallback: Q4_0}
  IQ4_XS: {bits: 4.25, block: 256, fallback: IQ4_NL}
  IQ3_S: {bits: 3.4375, block: 256, fallback: IQ4_NL}
  IQ3_XXS: {bits: 3.0625, block: 256, fallback: IQ4_NL}
  IQ2_S: {bits: 2.5625, block: 256, fallback: IQ4_NL}
  IQ2_XS: {bits: 2.3125, block: 256, fallback: IQ4_NL}
  IQ2_XXS: {bits: 2.0625, block: 256, fallback: IQ4_NL}
  IQ1_M: {bits: 1.75, block: 256, fallback: IQ4_NL}
  IQ1_S: {bits: 1.5625, block: 256, fallback: IQ4_NL}

# A file type is a mixture. Most tensors get `base`, and the head Q6_K. The other keys give types to kinds of
# tensor, each overruling those before it: in `every` block; in the `first` eighth of the blocks; in the first and
# last eighth (`edges`); in those and every third block between (`outer`); where four or more query heads share their
# keys (`grouped`); and in a model of `eight_experts`. `plain` types take no importance matrix.
schemes:
  F32: {base: F32, plain: true}
  F16: {base: F16, plain: true}
  BF16: {base: BF16, plain: true}
  Q8_0: {base: Q8_0, plain: true, every: {head: Q8_0}}
  MXFP4_MOE: {base: Q8_0, plain: true, every: {head: Q8_0, experts: MXFP4}}
  Q6_K: {base: Q6_K}
  Q5_K_M: {base: Q5_K, outer: {v: Q6_K, qkv: Q6_K, down: Q6_K}}
  Q5_K_S: {base: Q5_K}
  Q5_1: {base: Q5_1}
  Q5_0: {base: Q5_0, first: {down: Q5_1}}
  Q4_K_M: {base: Q4_K, outer: {v: Q6_K, qkv: Q6_K, down: Q6_K}, eight_experts: {output: Q5_K}}
  Q4_K_S: {base: Q4_K, first: {v: Q5_K, down: Q5_K}, eight_experts: {output: Q5_K}}
  Q4_1: {base: Q4_1}
  Q4_0: {base: Q4_0, first: {down: Q4_1}}
  IQ4_NL: {base: IQ4_NL, grouped: {v: Q5_K}, eight_experts: {output: Q5_K}}
  IQ4_XS: {base: IQ4_XS, grouped: {v: Q5_K}, eight_experts: {output: Q5_K}}
  Q3_K_L: {base: Q3_K, every: {v: Q5_K, qkv: Q5_K, output: Q5_K, down: Q5_K}, eight_experts: {output: Q3_K}}
  Q3_K_M: {base: Q3_K, every: {v: Q4_K, qkv: Q4_K, output: Q4_K, down: Q4_K}, eight_experts: {output: Q5_K}}
  Q3_K_S: {base: Q3_K, eight_experts: {output: Q5_K}}
  IQ3_M: {base: IQ3_S, every: {v: Q4_K, qkv: Q4_K, output: Q4_K}, first: {down: Q4_K}, eight_experts: {output: Q5_K}}
  IQ3_S: {base: IQ3_S, grouped: {v: Q4_K}, eight_experts: {output: Q5_K}}
  IQ3_XS:
    {base: IQ3_S, every: {q: IQ3_XXS, k: IQ3_XXS, gate: IQ3_XXS, up: IQ3_XXS}, edges: {gate: IQ3_S, up: IQ3_S},
     grouped: {v: Q4_K}, eight_experts: {output: Q5_K}}
  IQ3_XXS:
    {base: IQ3_XXS, every: {head: Q5_K, embedding: IQ3_S, q: IQ2_S, k: IQ2_S, output: IQ3_S}, grouped: {v: Q4_K},
     eight_experts: {output: Q5_K}}
  Q2_K: {base: Q2_K, every: {v: Q3_K, qkv: Q3_K, output: Q3_K, down: Q3_K}, grouped: {v: Q4_K}, eight_experts: {output: Q5_K}}
  Q2_K_S: {base: Q2_K, first: {down: Q4_K}, grouped: {v: Q4_K}}
  IQ2_M: {base: IQ2_S, every: &over_2 {head: Q5_K, embedding: IQ3_S, v: IQ3_S, qkv: IQ3_S, output: IQ3_S}, first: {down: IQ3_S}, grouped: {v: Q4_K}}
  IQ2_S: {base: IQ2_XS, every: *over_2, first: {down: IQ3_S}, grouped: {v: Q4_K}}
  IQ2_XS: {base: IQ2_XS, every: &near_2 {head: Q5_K, embedding: Q2_K, v: Q2_K, qkv: Q2_K}, first: {down: Q2_K}, grouped: {v: Q4_K}}
  IQ2_XXS: {base: IQ2_XXS, every: *near_2, first: {down: Q2_K}, grouped: {v: Q4_K}}
  IQ1_M: {base: IQ1_M, every: &under_2 {<<: *near_2, output: IQ2_XXS}, first: {down: Q2_K}, grouped: {v: Q4_K}}
  IQ1_S: {base: IQ1_S, every: *under_2, first: {down: Q2_K}, grouped: {v: Q4_K}}
  TQ2_0: {base: TQ2_0, plain: true, every: {embedding: Q4_K}}
  TQ1_0: {base: TQ1_0, plain: true, every: {embedding: Q4_K}}
  Q1_0: {base: Q1_0, plain: true}

aliases: {Q3_K: Q3_K_M, Q4_K: Q4_K_M, Q5_K: Q5_K_M}

# By a layer's role and projection: its tensors in GGUF, and their kind in the mixtures above.
layers:
  attention:
    q: {tensors: [attn_q], kind: q}
    k: {tensors: [attn_k], kind: k}
    v: {tensors: [attn_v], kind: v}
    qkv: {tensors: [attn_qkv], kind: qkv}
    output: {tensors: [attn_output], kind: output}
  mixer:  # Mamba's names, then those of LFM2's convolution and of Qwen's linear attention.
    input: {tensors: [ssm_in, shortconv.in_proj, attn_qkv]}
    output: {tensors: [ssm_out, shortconv.out_proj]}
  mlp:
    gate: {tensors: [ffn_gate], kind: gate}
    up: {tensors: [ffn_up], kind: up}
    gate_up: {tensors: [ffn_up], kind: up}
    down: {tensors: [ffn_down], kind: down}
  experts:
    gate: {tensors: [ffn_gate_exps], kind: gate}
    up: {tensors: [ffn_up_exps], kind: up}
    down: {tensors: [ffn_down_exps], kind: down}
  shared_experts:  # In a model with no routed experts, the converter stores them as a plain MLP.
    gate: {tensors: [ffn_gate_shexp], kind: gate}
    up: {tensors: [ffn_up_shexp], kind: up}
    gate_up: {tensors: [ffn_gate_shexp, ffn_up_shexp, ffn_gate, ffn_up], kind: up}
    down: {tensors: [ffn_down_shexp, ffn_down], kind: down}
  router:
    router: {tensors: [ffn_gate_inp]}
    shared_router: {tensors: [ffn_gate_inp_shexp]}

# What recipe=auto chooses among, unless the goal names types.
searched: [BF16, Q8_0, Q6_K, Q5_K_M, Q5_K_S, Q4_K_M, Q4_K_S, IQ4_XS, Q3_K_L, Q3_K_M, Q3_K_S, Q2_K]

# A GGUF source's keys, after its architecture's name, as config.json has them.
settings:
  block_count: num_hidden_layers
  context_length: max_position_embeddings
  embedding_length: hidden_size
  attention.head_count: num_attention_heads
  attention.head_count_kv: num_key_value_heads
  attention.key_length: head_dim
  expert_count: num_local_experts
  expert_used_count: num_experts_per_tok
