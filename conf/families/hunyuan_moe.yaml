title: Hunyuan A13B
model_types: [hunyuan_v1_moe]
extends: mixtral
parts:
  shared_experts:
    module: mlp.shared_mlp
    norm: post_attention_layernorm
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fed_by: {down: up}
    fused: [[gate, up]]
  router:
    module: mlp.gate
    norm: post_attention_layernorm
    layers: {wg: router}
