title: Llama 4
model_types: [llama4, llama4_text]
extends: mixtral
projectors: ["*multi_modal_projector.linear_1"]
parts:
  mlp: &mlp
    module: feed_forward
    norm: post_attention_layernorm
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fed_by: {down: up}
    fused: [[gate, up]]
  experts: {<<: *mlp, module: feed_forward.experts.*}
  shared_experts: {<<: *mlp, module: feed_forward.shared_expert}
  router:
    module: feed_forward
    norm: post_attention_layernorm
    layers: {router: router}
engines:
  vllm:
    rejected_expert_schemes: ["int4_wo_*", "uint4_wo_*"]  # Its loader cannot reshape their tensors.
  sglang:
    splits_qkv: true
    # It reorders the rows of q and k in each head, but neither their scales nor packed weights.
    rejected_schemes: {"*.self_attn.[qk]_proj": ["ptpc_*", "mx*", nvfp4, "*int4_*"]}
