# What an export can be. Each name is a folder in hyperquant/formats/, and the first format is the default.
#
#   export         The value of recipe.export.format that asks for it. If two share one, the scheme tells them apart.
#   engines        The engines that load it. The first is the default.
#   schemes        Its schemes: a list, or the name of a file in conf/ with the keys `schemes` and `aliases`.
#   in_words       Patterns of the schemes whose name alone asks for this format in quantize="…".
#   advice         What follows "Use" when a recipe names another scheme.
#   recipes        The shipped recipe that `plan` advises for a scheme: that of the first pattern that matches.
#   more_faithful  Shipped recipes to try after a weak result, the first first, each with the schemes that it beats.
#   lacks          The recipe keys that do not work with it.
#   needs          A Python package that it needs. The extra of the format's own name installs it.
#   suffix         If an engine is given one file and not a folder, how that file's name ends.
#   reads_files    Whether such a file can be the source too.
#   source_copies  The disk that its work files take, in copies of the source. With any, it takes no quantized source.
#   whole_model    Whether writing it holds the whole model in memory.
#   shares_work    Whether several workers can write it together.
#   own_rules      Whether its engines' rules differ from their usual ones, as conf/engines/<its name>/ then says.
#   online_rotation  Whether it can tell an engine to rotate a layer's input.
#   in_our_schemes  Whether it stores layers as conf/schemes.yaml has them. It can then hold a release's own codes and a
#                  quantized draft head, and can be written for a model that cannot be run.
#   size_margin    How far a predicted size may be short. Without it, recipe=auto cannot search in this format.
#   maker, tag     The library that the model card credits, and its tag on the hub.
quark:
  title: a Quark checkpoint
  export: safetensors
  engines: [vllm, sglang, atom, transformers]
  schemes: schemes
  advice: one of the schemes that `hyperquant list` shows.
  recipes: {"*int4*": int4_gptq, ptpc_int8: ptpc_int8, mxfp4: mxfp4_tuned, nvfp4: nvfp4_tuned, "*": ptpc_fp8}
  more_faithful:
    mxfp4_moe_tuned: [mxfp4, mxfp4_weight_only]
    mxfp4_tuned: [mxfp4]
    nvfp4_tuned: [nvfp4]
    int4_tuned: ["*int4*", "*fp4*"]
    ptpc_fp8: [fp8, "*int*", "*fp4*", "*fp6*"]
    ptpc_int8: [int8, "*int4*", "*fp4*", "*fp6*"]
  online_rotation: true
  in_our_schemes: true
  size_margin: 1.0002
  shares_work: true
  maker: AMD Quark
  tag: quark
compressed_tensors:
  title: compressed-tensors
  export: compressed-tensors
  engines: [vllm, sglang, transformers]
  schemes:
    [fp8, ptpc_fp8, fp8_block, mxfp8, int8, ptpc_int8, uint4_wo_32, uint4_wo_64, uint4_wo_128, uint4_wo_per_channel,
     int4_wo_32, int4_wo_64, int4_wo_128, int4_wo_per_channel, mxfp4_weight_only, mxfp4, nvfp4,
     fp8_wo_per_channel, int8_wo_128, int8_wo_per_channel, int4_128_fp8]
  advice: >-
    fp8, ptpc_fp8, fp8_block, mxfp8, int8, ptpc_int8, a scheme with _wo_ in its name, int4_128_fp8, mxfp4,
    mxfp4_weight_only or nvfp4, or set recipe.export.format=safetensors.
  more_faithful:
    mxfp4_moe_tuned: [mxfp4, mxfp4_weight_only]
    nvfp4_tuned: [nvfp4]
    int4_tuned: ["*int4*", "*fp4*"]
    ptpc_fp8: [fp8, "*int*", "*fp4*"]
    ptpc_int8: [int8, "*int4*", "*fp4*"]
  lacks: [attention]
  own_rules: true
  in_our_schemes: true
  size_margin: 1.0002
  shares_work: true
  maker: AMD Quark
  tag: compressed-tensors
nf4:
  title: bitsandbytes' NF4
  export: safetensors
  engines: [transformers]
  schemes: [nf4]
  in_words: [nf4]
  advice: nf4 for every layer that is not excluded.
  recipes: {nf4: nf4}
  more_faithful: {int4_tuned: [nf4]}
  lacks: [algorithm, kv_cache]
  needs: bitsandbytes
  shares_work: true
  maker: bitsandbytes
  tag: bitsandbytes
gguf:
  title: GGUF
  export: gguf
  engines: [llamacpp]
  schemes: gguf
  in_words: ["*Q*"]
  advice: one of llama.cpp's types, such as Q4_K_M or Q8_0.
  recipes: {Q8_0: gguf_q8_0, "*": gguf_q4_k_m}
  more_faithful: {gguf_q4_k_m: ["*Q[123]_*"], gguf_q8_0: ["*Q[1-6]_*", MXFP4_MOE]}
  lacks: [algorithm, evaluation.tasks, evaluation.answers]
  suffix: .gguf
  reads_files: true
  source_copies: 1
  size_margin: 1.005
  maker: llama.cpp
  tag: gguf
onnx:
  title: ONNX
  export: onnx
  engines: [onnxruntime]
  schemes: [int8, fp8]
  advice: int8 or fp8.
  lacks: [algorithm, evaluation.tasks, evaluation.answers]
  needs: onnxruntime
  suffix: .onnx
  source_copies: 3
  whole_model: true
  maker: AMD Quark
  tag: quark
