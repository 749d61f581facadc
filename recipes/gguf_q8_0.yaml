# hyperquant recipe=gguf_q8_0 gpu=t4 model=HuggingFaceTB/SmolLM2-135M-Instruct
description: A GGUF file in Q8_0, for llama.cpp; needs no calibration
scheme: Q8_0
export: {format: gguf}
calibration: {dataset: general}
evaluation: {text: general}
