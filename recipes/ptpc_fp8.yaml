# hyperquant recipe=ptpc_fp8 gpu=mi300x model=HuggingFaceTB/SmolLM2-135M-Instruct
description: FP8 weights per channel and activations per token; needs no calibration
scheme: ptpc_fp8
calibration: {dataset: general}
evaluation: {text: general}
