# hyperquant recipe=fp8 gpu=mi355x model=HuggingFaceTB/SmolLM2-135M-Instruct
defaults:
  - _self_
  - recipe: null
  - gpu: null

model: null               # a hub id or a folder; replaces the recipe's own model
quantize: null            # a request in words
params: null              # for `plan`: a size such as 7b, in place of a model
engine: null              # null is the recipe's, or the usual one for its format: vllm for Quark's
tp: 1                     # the GPUs that share each layer; it replaces the recipe's own
dp: 1                     # for a mixture of experts: groups of tp GPUs, each with its own attention and cache
concurrency: null         # the sequences of `context` tokens to serve at once; with no tp, the fewest GPUs are chosen
context: null             # the longest sequence to serve; null is as long as the model and the memory allow
output_dir: null          # null makes a new folder under ./outputs
overwrite: false
on_unsupported: fail
allow_emulated: false
workers: null             # the processes that share the job, one for each GPU; null is one, or torchrun's number
trust_remote_code: false
quote_text: false         # quote your own text in the log, the report and result.json

# For evaluation and serving. These can run code or reach a server, so no recipe may set them.
task_dir: null            # a folder of your own lm-eval tasks
source_url: null          # running servers, for bench or recipe.evaluation.backend=server
export_url: null
engine_path: null         # the engine's program, if that is not on PATH
engine_args: []
llamacpp_dir: null        # a built checkout of llama.cpp

bench:
  enabled: false          # end the job with `hyperquant bench`
  concurrency: [1, 8, 32]
  input_len: [512]
  output_len: [128]
  requests: null          # in each load; null is four for each stream, and eight at least
  seed: 0
  generator: null         # null is the engine's own, or guidellm
  generator_path: null
  tokenizer: null         # if the source is a GGUF file
