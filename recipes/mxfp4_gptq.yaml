# hyperquant recipe=mxfp4_gptq gpu=mi355x model=HuggingFaceTB/SmolLM2-135M-Instruct
description: MXFP4 weights and activations, with half the error for a calibration
extends: mxfp4
algorithm: [balance, clip, gptq]
calibration: {dataset: general, samples: 64, seq_len: 256}
