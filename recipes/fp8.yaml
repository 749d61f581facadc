# hyperquant recipe=fp8 gpu=mi300x model=HuggingFaceTB/SmolLM2-135M-Instruct
description: FP8 weights and activations with static scales, and an FP8 KV cache
scheme: fp8
kv_cache: fp8
calibration: {dataset: general, samples: 16, seq_len: 128}
evaluation: {text: general}
