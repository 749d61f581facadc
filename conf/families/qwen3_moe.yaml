title: Qwen3 MoE
model_types: [qwen3_moe]
extends: mixtral
engines:
  vllm: {quantized_routers: true}
  sglang: {splits_qkv: true}
