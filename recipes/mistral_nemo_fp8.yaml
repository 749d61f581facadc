# hyperquant recipe=mistral_nemo_fp8 gpu=mi300x
description: Mistral-Nemo Instruct in FP8, with an FP8 KV cache
model: mistralai/Mistral-Nemo-Instruct-2407
scheme: fp8
kv_cache: fp8
calibration: {dataset: pileval, samples: 128, seq_len: 512}
evaluation:
  text: general
  tasks: [openllm]
