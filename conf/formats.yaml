# What an export can be: its usual engine, its schemes, the recipe keys that it lacks, and a package that it needs.
# nf4 is chosen by its scheme, and the others by export.format. The schemes of the first two are in their own files.
safetensors: {title: a Quark checkpoint, engine: vllm, advice: one of the schemes that `hyperquant list` shows.}
gguf:
  title: GGUF
  engine: llamacpp
  advice: one of llama.cpp's types, such as Q4_K_M or Q8_0.
  lacks: [algorithm, evaluation.tasks]
nf4:
  title: bitsandbytes' NF4
  engine: transformers
  schemes: [nf4]
  advice: nf4 for every layer that is not excluded.
  lacks: [algorithm, kv_cache]
  needs: bitsandbytes
onnx:
  title: ONNX
  engine: onnxruntime
  schemes: [int8, fp8]
  advice: int8 or fp8.
  lacks: [algorithm, evaluation.tasks]
  needs: onnxruntime
