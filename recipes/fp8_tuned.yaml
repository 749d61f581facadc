# hyperquant recipe=fp8_tuned gpu=mi300x model=HuggingFaceTB/SmolLM2-135M-Instruct
description: FP8 with static scales and an FP8 KV cache, rounded with gradients for the least error
scheme: fp8
kv_cache: fp8
algorithm: [gradient_balance, two_sided]
calibration: {dataset: general, samples: 64, seq_len: 256}
evaluation: {text: general}
