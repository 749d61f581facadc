# The everyday words of a request in words. docs/words.md explains them to users.

# A word for layers means roles. Those after the first give way to a clause that names them.
# Each entry's first word is the one that messages use.
layers:
  - roles: [attention]
    words: [attention weights, attention, attn, self_attn, self-attention, self attention, attention blocks]
  - roles: [mixer]
    words: [mixer weights, mixer, mixers, mamba, ssm, linear attention, mamba blocks]
  - roles: [mlp, experts, shared_experts]  # In a mixture of experts, they are the MLP.
    words: [feed forward, mlp, mlps, ffn, ffns, feedforward, feed-forward, mlp blocks]
  - roles: [mlp]
    words: [dense mlp, dense mlps]
  - roles: [experts]
    words: [routed experts, experts, expert, moe, moe experts, routed expert, moe blocks]
  - roles: [shared_experts]
    words: [shared experts, shared expert, shared_experts, shared_expert]
  - roles: [router]
    words: [moe routers, router, routers, moe router, moe gate, moe gates]
  - roles: [head]
    words: [output head, head, lm_head, lm head, lm-head, output layer, language model head]
  # These two have no role, since only GGUF quantizes an embedding and nothing quantizes a tower.
  - roles: ["*embed*"]
    words: [token embeddings, embeddings, embedding, token embedding]
  - roles: ["*vis[iu]*"]
    words: [vision tower, vision, vision encoder]

# Words for all the layers that no other clause names.
the_rest:
  [rest, everything, all, layers, linear, linears, weights, model, other, others, remaining, everything else,
   all else, other layers, remaining layers, rest of model, rest of layers, whole model, entire model]

# Other names for schemes. A hyphen may stand for any space.
schemes:
  fp8: [static fp8, fp8 static, per tensor fp8, fp8 per tensor, fp8 e4m3, fp8_e4m3, w8a8 fp8, fp8 w8a8]
  ptpc_fp8: [dynamic fp8, fp8 dynamic, fp8_dynamic, per channel fp8, fp8 per channel, fp8 ptpc]
  fp8_block: [block fp8, blockwise fp8, fp8 blockwise]
  int8: [static int8, int8 static, per tensor int8, int8 per tensor, w8a8 int8, int8 w8a8]
  ptpc_int8: [dynamic int8, int8 dynamic, per channel int8, int8 per channel, int8 ptpc]
  mxfp4_weight_only: [weight only mxfp4]
  uint4_wo_32: [int4 g32, int4 group size 32]
  uint4_wo_64: [int4 g64, int4 group size 64]
  uint4_wo_128: [int4 g128, int4 group size 128]

# Names that several schemes could go by. The request is told which was taken.
loose_schemes:
  uint4_wo_32:
    names: [int4, w4a16, 4bit, 4 bit, 4 bits, int4 weight only, weight only int4, 4 bit weight only]
    note: >-
      4-bit integer weights in groups of 32, with 16-bit activations. For another kind, name it: uint4_wo_128, mxfp4,
      nvfp4 or nf4.

# What to tell a request whose clause has one of these regular expressions, and is not understood. The first wins.
advice:
  '\bkv(\b|_?cache)': The KV cache is either in FP8, with `fp8 kv cache`, or in 16 bits, with `kv cache in bf16`.
  'weights?.only': The schemes for weights alone are uint4_wo_32 and its kin, mxfp4_weight_only, nf4 and GGUF's types.
  '\b(8.?bits?|w8a8)\b': 'Say which 8 bits: ptpc_fp8, ptpc_int8, or for llama.cpp, gguf q8_0.'
  '\b(fp4|w4a4)\b': 'Say which FP4: mxfp4 or nvfp4.'
  '\b(mx)?fp6\b': 'Say which FP6: mxfp6_e2m3 or mxfp6_e3m2.'
  '\bgroup.?size\b|\bgroups of\b': The group size is part of the scheme's name, as in uint4_wo_128.
  '\bgguf\b|\bllama\.?cpp\b': Name one of llama.cpp's types, as in `gguf q4_k_m`.
  '\bactivations?\b': A scheme covers both weights and activations. `hyperquant plan gpu=… model=…` lists them.
  '\b(evaluate|evaluation|eval|benchmark|test) on\b': >-
    Words do not say what to measure. Add 'recipe.evaluation.tasks=[gsm8k]' or recipe.evaluation.text=FILE.
  '\d ?gi?b\b|\b(fast|small)(er|est)?\b|\bbest\b|\bquality\b': >-
    To state a goal, use recipe=auto with recipe.goal.max_gb=20 or recipe.goal.quality=high.
