# hyperquant recipe=auto gpu=mi355x model=HuggingFaceTB/SmolLM2-135M-Instruct recipe.goal.max_kl=0.05
description: The best mixture of schemes for a goal; by default, the smallest of high quality
goal: {}
algorithm: [balance, clip, gptq]
calibration: {dataset: general, samples: 32, seq_len: 256}
evaluation: {text: general}
