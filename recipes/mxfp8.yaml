# hyperquant recipe=mxfp8 gpu=mi355x model=HuggingFaceTB/SmolLM2-135M-Instruct
description: MXFP8 weights and activations; needs no calibration
scheme: mxfp8
calibration: {dataset: general}
evaluation: {text: general}
