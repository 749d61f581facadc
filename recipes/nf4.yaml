# hyperquant recipe=nf4 gpu=t4 model=HuggingFaceTB/SmolLM2-135M-Instruct
description: bitsandbytes' 4-bit NormalFloat, for transformers; needs no calibration
scheme: nf4
calibration: {dataset: general}
evaluation: {text: general}
