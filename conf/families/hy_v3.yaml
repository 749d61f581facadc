title: Hunyuan 3
model_types: [hy_v3]
extends: mixtral
parts:
  shared_experts:
    module: mlp.shared_mlp
    norm: post_attention_layernorm
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fed_by: {down: up}
    fused: [[gate, up]]
  router:
    module: mlp.router
    norm: post_attention_layernorm
    layers: {gate: router}
engines:
  sglang:
    renamed: {'^model\.': .model.}
    also_named: {'\.up_proj$': .gate_up_proj}  # It does not know which layers that one fuses.
