"""hyperquant --help and --version"""

from importlib import metadata

from hyperquant.core.console import write_plain

USAGE = """\
Turn a short YAML recipe into a quantized LLM that loads in your serving engine.

  hyperquant recipe=NAME|PATH gpu=NAME [KEY=VALUE ...]    quantize, verify and measure
  hyperquant recipe=auto gpu=NAME model=ID [recipe.goal.max_kl=0.05|max_gb=20|quality=high]
                                                          find the best recipe for a goal
  hyperquant -m recipe=A,B gpu=C,D [KEY=VALUE ...]        a sweep: every combination
  hyperquant plan KEY=VALUE ... [--json]                  the verdict alone; with no recipe, every scheme
  hyperquant import FILE                                  our recipe for llm-compressor's, or for a checkpoint's config
  hyperquant verify DIR [--source ID|DIR] [--json]        check any Quark or compressed-tensors checkpoint
  hyperquant inspect ID|DIR|FILE.gguf [--json]            describe a model
  hyperquant evaluate RUN [recipe.evaluation.KEY=...]     measure a run again, on other tasks
  hyperquant evaluate RUN export_url=URL                  check that a running server computes the export
  hyperquant evaluate ID|DIR --source ID|DIR              measure a checkpoint that another tool made
  hyperquant bench RUN [bench.KEY=...]                    serve source and export, and measure their speed
  hyperquant compare RUN... [--csv|--json|--markdown]     set runs side by side
  hyperquant push RUN OWNER/REPO [--public]               upload a run; recipe=hf://OWNER/REPO repeats it
  hyperquant setup llamacpp                               fetch the programs that GGUF needs
  hyperquant doctor [LOG]                                 check this machine, or explain an error
  hyperquant prelude --model M ... [-- COMMAND]           the quantization step of a pipeline
  hyperquant list [recipes|gpus|models]                   the recipes and the GPUs, or the model families
  hyperquant schema                                       the JSON Schema of recipes, for your editor
  hyperquant example [DIR]                                copy a small task, as a start for your own

Keys:
  recipe=NAME|PATH          or hf://OWNER/REPO, for the recipe of a model that was pushed
  model=ID|DIR              a hub id or a folder, of a model or a LoRA adapter; replaces the recipe's own model
  quantize="fp8, gptq"      a request in words, in place of a recipe or on top of one
  gpu=NAME                  where it will be served (recipe.device is where it is quantized); plan takes A,B
  engine=vllm               or sglang, atom, llamacpp, transformers, onnxruntime; by default the recipe's
  tp=1                      how many GPUs will share each of its layers
  dp=1                      for a mixture of experts: groups of tp GPUs, each with its own attention and cache
  concurrency=N             the sequences to serve at once; with no tp, the fewest GPUs are chosen
  context=N                 the longest sequence that must fit
  params=7b                 for plan: a size in place of a model
  output_dir=DIR            the run's folder; by default a new one under ./outputs
  overwrite=false           replace what an earlier job wrote in output_dir
  on_unsupported=fail       skip: exit with 0 and give the source as the model to serve
  allow_emulated=false      accept a scheme that the GPU only simulates
  workers=1                 share the job among this many processes, one for each GPU
  trust_remote_code=false   run the model's own Python code
  quote_text=false          quote your own text in the log, the report and result.json
  bench.enabled=false       end the job with `bench`
  llamacpp_dir=DIR          your own llama.cpp
  task_dir=DIR              a folder of your own lm-eval tasks
  recipe.KEY=VALUE          any key of the recipe, such as recipe.calibration.dataset=my.jsonl
  ~KEY                      delete a key, so that it has its default again, such as '~recipe.kv_cache'

Flags of a job or a sweep:
  --json                    print one JSON document, however it ends; list, evaluate and bench take it too
  --config-dir DIR, -cd     add your own DIR/gpu/NAME.yaml and DIR/recipe/NAME.yaml; plan and list take it too
  --cfg job|hydra|all, -c   print the composed config and run nothing; with --package KEY and --resolve
  --info [TOPIC], -i        print where Hydra found each part, and run nothing

To complete recipes, GPUs and keys with Tab in bash or zsh: eval "$(hyperquant -sc install=bash)"

Exit codes: 0 done or skipped, 2 wrong or unsupported request, 3 run or verification failed,
4 the model was written but missed its accuracy gate, or a server does not compute it.

Try: hyperquant recipe=fp8 gpu=mi355x model=HuggingFaceTB/SmolLM2-135M-Instruct"""


def main(words: list[str]) -> int:
    """Prints the version if `words` ask for it alone, or else the usage, and returns the exit code."""
    if words == ["--version"]:
        write_plain(f"hyperquant {metadata.version('hyperquant')}")
    else:
        write_plain(USAGE)
    return 0
