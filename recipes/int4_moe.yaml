# hyperquant recipe=int4_moe gpu=mi300x model=ibm-granite/granite-3.1-1b-a400m-instruct
description: The routed experts in symmetric INT4 in groups of 32, and an FP8 KV cache; for an MI300X
scheme: int4_wo_32
include_layers: [experts]
kv_cache: fp8
calibration: {dataset: general, samples: 16, seq_len: 128}
evaluation: {text: general}
