# hyperquant recipe=mxfp4 gpu=mi355x model=HuggingFaceTB/SmolLM2-135M-Instruct
description: MXFP4 weights and activations; needs no calibration
scheme: mxfp4
calibration: {dataset: general}
evaluation: {text: general}
