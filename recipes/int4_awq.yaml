# hyperquant recipe=int4_awq gpu=rx7900xtx model=HuggingFaceTB/SmolLM2-135M-Instruct
description: 4-bit integer weights in groups of 32, scaled and clipped by AWQ
scheme: uint4_wo_32
algorithm: awq
calibration: {dataset: general, samples: 16, seq_len: 128}
evaluation: {text: general}
