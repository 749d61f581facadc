# hyperquant recipe=gguf_q4_k_m gpu=t4 model=HuggingFaceTB/SmolLM2-135M-Instruct
description: A GGUF file in Q4_K_M, with an importance matrix, for llama.cpp
scheme: Q4_K_M
export: {format: gguf}
calibration: {dataset: general, samples: 16, seq_len: 256}
evaluation: {text: general}
