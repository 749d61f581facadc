# hyperquant recipe=ptpc_int8 gpu=mi210 model=HuggingFaceTB/SmolLM2-135M-Instruct
description: INT8 weights per channel and activations per token, for GPUs without FP8
scheme: ptpc_int8
calibration: {dataset: general}
evaluation: {text: general}
