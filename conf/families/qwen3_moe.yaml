title: Qwen3 MoE
model_types: [qwen3_moe]
extends: mixtral
engines:
  # Its list of fused layers lacks gate_up_proj, which only a model with dense blocks has.
  vllm: {quantized_routers: true, no_input_rotation: ["*.mlp.gate_proj", "*.mlp.up_proj"]}
  sglang: {splits_qkv: true}
