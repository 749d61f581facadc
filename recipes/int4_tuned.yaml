# hyperquant recipe=int4_tuned gpu=rx7900xtx model=HuggingFaceTB/SmolLM2-135M-Instruct
description: 4-bit integer weights in groups of 32, rounded with gradients for the least error
scheme: uint4_wo_32
algorithm: [gradient_balance, two_sided]
calibration: {dataset: general, samples: 64, seq_len: 256}
evaluation: {text: general}
