# hyperquant recipe=int4_gptq gpu=rx7900xtx model=HuggingFaceTB/SmolLM2-135M-Instruct
description: 4-bit integer weights in groups of 32, with searched scales, corrected by GPTQ
scheme: uint4_wo_32
algorithm: [balance, clip, gptq]
calibration: {dataset: general, samples: 32, seq_len: 256}
evaluation: {text: general}
