title: Qwen2 MoE
model_types: [qwen2_moe]
extends: mixtral
parts:
  shared_experts:
    module: mlp.shared_expert
    norm: post_attention_layernorm
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fed_by: {down: up}
    fused: [[gate, up]]
  router:
    module: mlp
    norm: post_attention_layernorm
    layers: {gate: router, shared_expert_gate: shared_router}
