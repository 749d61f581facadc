# Errors from other libraries: the stage, the cause, and a fix in our own keys. The first match wins. `pattern` is a
# regular expression, searched for in the traceback or log without regard to case. An entry without one is for memory
# that ran out, in that `work` of a job (see core/progress.py).
- pattern: No module named '?quark
  stage: set-up
  cause: AMD Quark is not installed.
  fix: Run `pip install "amd-quark==0.13.*"`.
- pattern: No module named '?gguf|import of gguf halted|gguf package
  stage: set-up
  cause: The gguf package is not installed.
  fix: Run `pip install gguf`.
- pattern: No module named '?(torch|transformers)\b(?!\.)
  stage: set-up
  cause: torch or transformers is not installed.
  fix: Install hyperquant again with its dependencies, as its README says.
- pattern: >-
    (CUDA|ROCM)_HOME environment variable is not set|(nvcc|hipcc)'?:? (command )?not found|No such file or directory:
    '[^']*(nvcc|hipcc)'|builds its kernels with (nvcc|hipcc)
  stage: set-up
  cause: Where torch sees a GPU, Quark needs nvcc or hipcc to build its kernels.
  fix: Install the CUDA toolkit or ROCm's HIP SDK. `hyperquant doctor` names the version.
- pattern: >-
    Ninja is required|Error building extension|(c|g|clang)\+\+'?:? (command )?not found|\['which', '[^']*\+\+'\]|No such
    file or directory: '[^']*\+\+'|Failed to find C(\+\+)? compiler|InvalidCxxCompiler|kernel (compile error|build failed)|JIT
    compil\w+ (failed|error)
  stage: set-up
  cause: Quark could not build its kernels, which needs a C++ compiler.
  fix: Install one (`apt install g++`), or name it in CXX. With a GPU build of torch, hipcc or nvcc is needed too.
- pattern: >-
    Torch not compiled with CUDA|No (HIP|CUDA) GPUs are available|Found no NVIDIA driver|Attempting to deserialize
    object on a CUDA device|is only implemented in CUDA devices
  stage: set-up
  cause: This torch is a CPU build, or sees no GPU.
  fix: Install torch's build for your ROCm or CUDA version, or set recipe.device=cpu.
- pattern: >-
    invalid device function|no kernel image is available|hipErrorNoBinaryForGpu|driver on your system is too
    old|undefined symbol|lib(cudart|cudnn|cublas|amdhip64|nccl|rccl)\S*: cannot open|operator torchvision::\w+ does not exist
  stage: set-up
  cause: This build of torch does not match the GPU, its driver, or a package built against torch.
  fix: Install torch's build for your ROCm or CUDA version, and check with `hyperquant doctor`; or set recipe.device=cpu.
- pattern: (attribute|name) '?_?(seen_tokens|get_max_length|get_usable_length)
  stage: loading
  cause: The model's own code was written for an older transformers, whose cache had methods that are now gone.
  fix: Set trust_remote_code=false if transformers has this model built in, or set recipe.revision to a newer one.
- pattern: contains custom code|requires you to execute|pass the argument `trust_remote_code=True`
  stage: loading
  cause: The model needs its own Python code to run.
  fix: Read its .py files, then add trust_remote_code=true to the command.
- pattern: Transformers does not recognize this architecture|cannot import name '\w+' from 'transformers|No module named '?transformers\.
  stage: loading
  cause: The installed transformers is too old, or too new, for this model or for Quark.
  fix: Run `pip install --upgrade transformers`. A model that brings its own code needs trust_remote_code=true.
- pattern: RepositoryNotFound|Repository Not Found|is not a valid model identifier|is not a local folder|LocalEntryNotFound
  stage: loading
  cause: The model is neither a local folder nor within reach on the hub.
  fix: Check model=, and the network.
- pattern: GatedRepo|gated repo|Access to model \S+ is restricted|40[13] (Client Error|Forbidden|Unauthorized)
  stage: loading
  cause: The model is gated or private.
  fix: Accept its terms on the hub and run `hf auth login`, or set model= to a local copy.
- pattern: >-
    No module named '?(sentencepiece|tiktoken)|requires the (SentencePiece|protobuf) library|make sure you have
    sentencepiece installed
  stage: tokenizer
  cause: The tokenizer needs a package that is not installed.
  fix: Run `pip install sentencepiece tiktoken protobuf`.
- pattern: Can't load (the )?tokenizer|Couldn't instantiate the backend tokenizer|Unable to load vocabulary
  stage: tokenizer
  cause: The model's tokenizer files are missing, or need sentencepiece.
  fix: Copy tokenizer.json and tokenizer_config.json into the folder given as model=, or run `pip install sentencepiece`.
- work: whole model
  stage: evaluation
  cause: The whole model, which tasks need in transformers, does not fit in memory.
  fix: Use more GPUs, or serve both models and run `hyperquant evaluate RUN recipe.evaluation.backend=server`.
- work: sampling
  stage: loading
  cause: The weights do not fit in memory.
  fix: >-
    Only `self` text needs the whole model: set recipe.calibration.dataset and recipe.evaluation.text to general.
    Or set recipe.device=all, or recipe.device=cpu.
- work: tasks
  stage: evaluation
  cause: A task's activations do not fit in memory, even for one prompt at a time.
  fix: Use more GPUs, lower recipe.evaluation.num_fewshot, or set recipe.evaluation.backend=vllm.
- work: fidelity
  stage: evaluation
  cause: The activations of the evaluation text do not fit in memory.
  fix: Lower recipe.evaluation.seq_len or recipe.evaluation.samples.
- work: quantizing
  stage: calibration
  cause: A block and its activations do not fit in memory.
  fix: >-
    Lower recipe.calibration.batch_size, recipe.calibration.seq_len or recipe.calibration.samples. If the block alone is
    too large, use a larger GPU, or recipe.device=cpu.
- stage: memory
  cause: Memory ran out.
  fix: Free some memory, or set recipe.device to a larger device. `hyperquant plan` estimates what the job needs.
- pattern: >-
    have the same dtype|expected scalar type \w+ but found|Input type \(\S+\) and (weight|bias) type|not implemented
    for '(Half|BFloat16|Float8\w+)'
  stage: calibration
  cause: Two tensors have different dtypes, or this device has no kernel for the model's dtype.
  fix: Try another recipe.device, or save the source in one dtype (BF16) and give that as model=.
- pattern: no model template defined
  stage: quantizing
  cause: Quark has no template for this model type.
  fix: hyperquant derives one. If it finds no attention layers, name them in recipe.template.kv_layers.
- pattern: No built-in \w+ configuration|Unsupported algorithm|prev_op .* not supported|Unable to perform scale
  stage: quantizing
  cause: The algorithm's config does not match this model's layers.
  fix: Set recipe.algorithm=gptq, which needs no config, or recipe.algorithm=null.
- pattern: UnsupportedOperator|to ONNX opset version \d+ is not supported|No ONNX function found|is not a registered function/op
  stage: export
  cause: The model or the scheme uses an operator that ONNX does not have.
  fix: Set recipe.export.format=safetensors, or choose recipe.scheme=int8.
- pattern: No space left on device|Disk quota exceeded|File too large
  stage: export
  cause: The disk is full.
  fix: Free some space, or set output_dir= to another disk; `hyperquant plan` says how much is needed.
- pattern: Permission denied|Read-only file system
  stage: export
  cause: A folder cannot be written.
  fix: Set output_dir= to a folder of yours. If the path is a cache, set HYPERQUANT_CACHE or HF_HOME.
