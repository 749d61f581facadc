# hyperquant recipe=mxfp4_moe_fp8 gpu=mi355x model=ibm-granite/granite-3.1-1b-a400m-instruct
description: Routed and shared experts in MXFP4, other layers in per-channel FP8, and an FP8 KV cache; for an MI355X
scheme: mxfp4
layers: {attention: ptpc_fp8, mixer: ptpc_fp8, mlp: ptpc_fp8}
kv_cache: fp8
calibration: {dataset: general, samples: 16, seq_len: 128}
evaluation: {text: general}
