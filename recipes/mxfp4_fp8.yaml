# hyperquant recipe=mxfp4_fp8 gpu=mi355x model=HuggingFaceTB/SmolLM2-135M-Instruct
description: MXFP4 weights with FP8 activations
scheme: mxfp4_fp8
calibration: {dataset: general, samples: 16, seq_len: 128}
evaluation: {text: general}
