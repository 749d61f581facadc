# hyperquant recipe=mxfp4_tuned gpu=mi355x model=HuggingFaceTB/SmolLM2-135M-Instruct
description: MXFP4 weights and activations, rotated and rounded with gradients for the least error
scheme: mxfp4
algorithm: [gradient_balance, online_rotation, two_sided]
calibration: {dataset: general, samples: 64, seq_len: 256}
evaluation: {text: general}
