# The vocabulary and the grammar of a request in words. docs/recipes.md explains them to users.
# In the vocabulary, a hyphen or an underscore may stand for any space, and the longest phrase wins.

# These are passed over.
filler:
  [please, use, using, apply, the, a, an, as, quantize, quantized, quantization, quantise, quantisation, i want, i need,
   i would like, "i'd like", can you, give me, "let's", also, make, convert, compress, run, do, go, it, precision,
   version, everywhere, too, put, stay, stays, remain, remains]

# The grammar's own words, each with its synonyms.
words:
  ",": [;, "\n", +, with, then, plus]
  and: []
  but: []
  in: [to, at, is, "=", ":"]
  for: ["on"]
  of: [from]
  via: [by]
  only: [just]
  all: []
  keep: [keeping, leave, leaving]
  except: [except for]
  exclude:
    [excluding, skip, skipping, ignore, but not, other than, apart from, "don't quantize", dont quantize,
     do not quantize, never quantize, "don't quantise", do not quantise, never quantise]
  not: ["no", never, without, unless, "don't", dont, disable, disabled, "off", none]
  model: [global, globally, my model, this model, weights and activations, both weights and activations]
  everything: []
  scheme: []
  algorithm: []
  export: [exported, save, saved, format]
  layers: [layer, modules, module, projections, projection, blocks]
  weights: [weight]
  weight_only: [weights only, only weights, just weights, only the weights, just the weights]
  attention: [attn]
  computation: [compute, computed, math, maths, kernel, kernels]
  kv_cache: [kv, kvcache]
  min_kv_scale: [minimum kv scale]
  16_bits: [16 bit, 16bit, bf16, bfloat16, full precision, unquantized, untouched, alone, as is, as it is]
  calibrate: [calibrated, calibration, calibrate with, calibrated with, calibration with]
  dataset: [data set, calibration data, calibration text, calibration file, calibration set]
  samples: []
  tokens: []
  seq_len: [sequence length]
  batch_size: []
  seed: []
  gap: [max gap, drop, loss]
  at_most: [accept, allow, tolerate, up to, max, maximum, within, under, <=]
  relative: [accuracy, eval, evaluation]
  percent: ["%"]

# A clause is a regular expression over those words, the word fp8, and these kinds of word: SCHEME, ALGORITHM, EXPORT,
# LAYERS (a word from the table below, some blocks, or a module's name), NUMBER, DECIMAL, and any other WORD.
parts:
  scheme: SCHEME | fp8
  layer: all? (LAYERS | attention) (layers | weights)? | all layers? | everything | layers | weights | model
  layers: <layer> ((, | and | , and) (<layer> | NUMBER))* | WORD layers?
  # In "fp8 for a, b and c in int8", b goes with c.
  last_layers: <layers> (?! and <layers> in) | <layer>
  glue: in | for | via | model | scheme | algorithm | export | weights
  source: (?! , | and) ANY
  share: NUMBER percent | DECIMAL percent?
  # Only these can follow a clause.
  end: ", | and | but | except | exclude | keep | $"

# The longest clause wins, and of two that are as long, the first.
clauses:
  names:
    - (everything in)? (<glue>* (<scheme> | ALGORITHM | EXPORT))+ <glue>*
    - <scheme> everything
  weights_alone:
    - weight_only in? <scheme> (via? ALGORITHM)?
    - <scheme> (for? weight_only | only for weights) (via? ALGORITHM)?
    - weights in <scheme> only
    - only <scheme> weights
  fp8_cache:
    - fp8 for? kv_cache scheme?
    - kv_cache scheme? in? fp8
  plain_cache:
    - but? keep? kv_cache scheme? in? 16_bits
    - 16_bits for? kv_cache
  fp8_attention:
    - fp8 attention computation?
    - attention scheme in? fp8
    - (computation attention | attention computation) in? fp8
  only_layers:
    - only <layers> (in? <scheme>)?
    - <layers> (only (in? <scheme>)? | in <scheme> only)
    - <scheme> (only for | for only) <last_layers>
    - <scheme> for? <layers> only
  exclusion:
    - but? (exclude | except) (layers | in | layers in)? <layers>
    - (but | except)? keep? <layers> in? 16_bits
    - 16_bits for <last_layers>
  all_except:
    - (everything | all layers?) (except | but) <layers> in <scheme>
    - <scheme> for? (everything | all layers?) but <layers>
  layer_schemes:
    - but? keep? <layers> in <scheme>
    - except keep? <layer> in <scheme>
    - <layer> <scheme>
    - but? <scheme> (for | in) <last_layers>
    - <scheme> (?! WORD) <last_layers>
  calibration:
    - (calibrate for?)? (?P<samples> NUMBER) calibrate? samples (of (?P<seq_len> NUMBER) tokens)?
      (of (?P<dataset> <source>))?
    - calibrate? samples (in | of)? (?P<samples> NUMBER)
    - seq_len (in | of)? (?P<seq_len> NUMBER)
    - batch_size (in | of)? (?P<batch_size> NUMBER)
    - seed (in | of)? (?P<seed> NUMBER)
    - (calibrate | calibrate? dataset) (for | of | in)? (?P<dataset> <source>)
    - (?P<dataset> <source>) for? calibrate
  min_kv_scale:
    - min_kv_scale (in | of)? (NUMBER | DECIMAL)
  max_gap:
    - at_most* <share> relative* gap
    - at_most* relative* gap (in | of | at_most)? <share>

# A word for layers means roles. Those after the first give way to a clause that names them.
layers:
  - roles: [attention]
    words: [attention, attn, self attn, self attention]
  - roles: [mixer]
    words: [mixer, mixers, mamba, ssm, linear attention]
  - roles: [mlp, experts, shared_experts]  # In a mixture of experts, they are the MLP.
    words: [feed forward, mlp, mlps, ffn, ffns, feedforward]
  - roles: [mlp]
    words: [dense mlp, dense mlps]
  - roles: [experts]
    words: [routed experts, experts, expert, moe, moe experts, routed expert]
  - roles: [shared_experts]
    words: [shared experts, shared expert]
  - roles: [router]
    words: [router, routers, moe router, moe routers, moe gate, moe gates]
  - roles: [head]
    words: [head, output head, lm head, output layer, language model head]
  - roles: [mtp]
    words: [draft head, mtp, mtp head, mtp layers, draft layers]
  # These two have no role, since only GGUF quantizes an embedding and nothing quantizes a tower.
  - roles: ["*embed*"]
    words: [token embeddings, embeddings, embedding, token embedding]
  - roles: ["*vis[iu]*"]
    words: [vision tower, vision, vision encoder]
  # These are all the layers that no other clause names.
  - roles: [attention, mixer, mlp, experts, shared_experts]
    words:
      [rest, linear, linears, other, others, remaining, everything else, all else, rest of the model, rest of model,
       rest of the layers, rest of layers, whole model, entire model]

# Other names for schemes.
schemes:
  fp8: [static fp8, fp8 static, per tensor fp8, fp8 per tensor, fp8 e4m3, w8a8 fp8, fp8 w8a8]
  ptpc_fp8: [dynamic fp8, fp8 dynamic, per channel fp8, fp8 per channel, fp8 ptpc]
  fp8_block: [block fp8, blockwise fp8, fp8 blockwise]
  int8: [static int8, int8 static, per tensor int8, int8 per tensor, w8a8 int8, int8 w8a8]
  ptpc_int8: [dynamic int8, int8 dynamic, per channel int8, int8 per channel, int8 ptpc]
  uint4_wo_32: [int4 g32, int4 group size 32]
  uint4_wo_64: [int4 g64, int4 group size 64]
  uint4_wo_128: [int4 g128, int4 group size 128]

# Names that several schemes could go by. The request is told which was taken.
loose_schemes:
  uint4_wo_32:
    names: [int4, w4a16, 4bit, 4 bit, 4 bits]
    note: >-
      4-bit integer weights in groups of 32, with 16-bit activations. For another kind, name it: uint4_wo_128, mxfp4,
      nvfp4 or nf4. llm-compressor's W4A16 is int4_wo_128.

# What to tell a request whose clause has one of these regular expressions, and is not understood. The first wins.
advice:
  '\bkv(\b|_?cache)': The KV cache is either in FP8, with `fp8 kv cache`, or in 16 bits, with `kv cache in bf16`.
  'weights?.only|(only|just).* weights?|weights? .* only':
    The schemes for weights alone are uint4_wo_32 and its kin, mxfp4_weight_only, nf4 and GGUF's types.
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
