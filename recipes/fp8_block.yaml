# hyperquant recipe=fp8_block gpu=mi300x model=HuggingFaceTB/SmolLM2-1.7B-Instruct
description: FP8 weights in blocks of 128 x 128 and activations in groups of 128; needs no calibration
scheme: fp8_block
calibration: {dataset: general}
evaluation: {text: general}
