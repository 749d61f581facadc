# hyperquant recipe=ptpc_int8_gptq gpu=mi210 model=HuggingFaceTB/SmolLM2-135M-Instruct
description: INT8 weights and activations, balanced and corrected by GPTQ
extends: ptpc_int8
algorithm: [balance, gptq]
calibration: {dataset: general, samples: 32, seq_len: 256}
