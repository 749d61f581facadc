# Each block has one norm and one part, which is called `mixer` whatever it does.
title: Nemotron-H and Nemotron 3
model_types: [nemotron_h]
checked_in_vllm:
  depth: matching
  why: The CPU build has no kernel for experts without a gate.
final_norm: norm_f
no_rotation_with: {moe_latent_size: its experts work in a latent space and not on the residual stream}
not_smoothed: >-
  Where the experts work in a latent space, they read no norm, and no norm or single layer feeds the layer that leads
  out of it.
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
    fed_by: {down: up}
    feed: squared_rows
  experts: &experts
    module: mixer.experts.*
    norm: norm
    layers: {up_proj: up, down_proj: down}
    fed_by: {down: up}
    feed: squared_rows
  shared_experts: {<<: *experts, module: mixer.shared_experts}
  router:
    module: mixer
    norm: norm
    layers: {gate: router}
engines:
  sglang: {splits_qkv: true}
