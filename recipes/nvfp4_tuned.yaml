# hyperquant recipe=nvfp4_tuned gpu=b200 model=HuggingFaceTB/SmolLM2-135M-Instruct
description: NVFP4 weights and activations, rounded with gradients for the least error
scheme: nvfp4
algorithm: [gradient_balance, two_sided]
calibration: {dataset: general, samples: 64, seq_len: 256}
evaluation: {text: general}
