title: OLMo 2 and Olmo 3
model_types: [olmo3, olmo2]
final_norm: model.norm
no_rotation: it has a norm after each sub-layer, which a rotation cannot pass through
not_smoothed: No norm comes before attention or the MLP, so q, k, v, gate and up have nothing to take a factor.
parts:
  attention:
    module: self_attn
    layers: {q_proj: q, k_proj: k, v_proj: v, o_proj: output}
    fed_by: {output: v}
    fused: [[q, k, v]]
  mlp:
    module: mlp
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fed_by: {down: up}
    fused: [[gate, up]]
