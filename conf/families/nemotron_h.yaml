# Each block has one norm and one part, which is called `mixer` whatever it does.
title: Nemotron-H and Nemotron 3
model_types: [nemotron_h]
final_norm: norm_f
no_rotation_with: {moe_latent_size: its experts work in a latent space and not on the residual stream}
not_smoothed: >-
  The MLPs square what up computes, so it cannot take a factor as it is. The router shares its norm with the experts,
  and must stay as it is.
parts:
  attention:
    module: mixer
    norm: norm
    layers: {q_proj: q, k_proj: k, v_proj: v, o_proj: output}
    fed_by: {output: v}
    fused: [[q, k, v]]
  mixer:
    module: mixer
    norm: norm
    layers: {in_proj: input, out_proj: output}
    reads: {out_proj: mixer.norm}
  mlp:
    module: mixer
    norm: norm
    layers: {up_proj: up, down_proj: down, fc1_latent_proj: input, fc2_latent_proj: output}
  experts: &experts
    module: mixer.experts.*
    norm: norm
    layers: {up_proj: up, down_proj: down}
  shared_experts: {<<: *experts, module: mixer.shared_experts}
  router:
    module: mixer
    norm: norm
    layers: {gate: router}
