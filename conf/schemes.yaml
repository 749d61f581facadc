# How each scheme stores a layer. The names are Quark's, except ptpc_int8, fp8_block, mxfp8, int4_128_fp8 and
# the weight-only ones of 8 bits.
# A `block` is a square of `group_size` rows and columns.
# `static` activations have a scale in the checkpoint, so they need calibration text.
schemes:
  fp8: {weights: fp8_e4m3, per: tensor, activations: fp8_e4m3, static: true}
  ptpc_fp8: {weights: fp8_e4m3, per: channel, activations: fp8_e4m3}
  fp8_block: {weights: fp8_e4m3, per: block, group_size: 128, activations: fp8_e4m3}
  mxfp8: {weights: fp8_e4m3, per: group, group_size: 32, scale: e8m0, activations: fp8_e4m3}
  int8: {weights: int8, per: tensor, activations: int8, static: true}
  ptpc_int8: {weights: int8, per: channel, activations: int8}
  fp8_wo_per_channel: {weights: fp8_e4m3, per: channel}
  int8_wo_128: {weights: int8, per: group, group_size: 128}
  int8_wo_per_channel: {weights: int8, per: channel}
  mxfp6_e2m3: {weights: fp6_e2m3, per: group, group_size: 32, scale: e8m0, activations: fp6_e2m3}
  mxfp6_e3m2: {weights: fp6_e3m2, per: group, group_size: 32, scale: e8m0, activations: fp6_e3m2}
  uint4_wo_32: {weights: uint4, per: group, group_size: 32}
  uint4_wo_64: {weights: uint4, per: group, group_size: 64}
  uint4_wo_128: {weights: uint4, per: group, group_size: 128}
  uint4_wo_per_channel: {weights: uint4, per: channel}
  int4_wo_32: {weights: int4, per: group, group_size: 32}
  int4_wo_64: {weights: int4, per: group, group_size: 64}
  int4_wo_128: {weights: int4, per: group, group_size: 128}
  int4_wo_per_channel: {weights: int4, per: channel}
  int4_wa_64: {weights: int4, per: group, group_size: 64, activations: int4}
  int4_128_fp8: {weights: int4, per: group, group_size: 128, activations: fp8_e4m3}
  int4_fp8: {weights: int4, per: channel, two_stage: true, activations: fp8_e4m3}
  mxfp4_weight_only: {weights: fp4, per: group, group_size: 32, scale: e8m0}
  mxfp4_fp8: {weights: fp4, per: group, group_size: 32, scale: e8m0, activations: fp8_e4m3, static: true}
  mxfp4_mxfp6_e2m3: {weights: fp4, per: group, group_size: 32, scale: e8m0, activations: fp6_e2m3}
  mxfp4: {weights: fp4, per: group, group_size: 32, scale: e8m0, activations: fp4}
  nvfp4: {weights: fp4, per: group, group_size: 16, scale: e4m3, two_stage: true, activations: fp4, static: true}
  amdfp4: {weights: fp4, per: group, group_size: 16, scale: e5m3, activations: fp4}
  amdfp4_g32: {weights: fp4, per: group, group_size: 32, scale: e5m3, activations: fp4}

# What `plan` may recommend, by the loss to expect. Within a class, what the GPU has arithmetic for comes first, and then
# this order. The shipped `recipes_for_experts` are weighed beside the schemes if the model has experts.
recipes_for_experts: [int4_moe, mxfp4_moe_tuned, mxfp4_moe]
preferred:
  very small: [ptpc_fp8, ptpc_int8, Q8_0, Q6_K]
  small:
    [int4_moe, mxfp4_moe_tuned, mxfp4_moe, uint4_wo_32, int4_wo_32, uint4_wo_128, int4_wo_128, nvfp4, mxfp4,
     mxfp4_weight_only, nf4, Q5_K_M, Q4_K_M]
  large: [Q3_K_M, Q2_K]

# The names in Quark's older scripts. Those of compressed-tensors are in other_tools.yaml.
aliases:
  w_fp8_a_fp8: fp8
  w_int8_a_int8_per_tensor_sym: int8
  w_int8_a_int8_per_token_dynamic: ptpc_int8
  w_int4_per_channel_sym: int4_wo_per_channel
  w_uint4_per_channel_asym: uint4_wo_per_channel
  w_mxfp4_a_mxfp4: mxfp4
  w_mxfp8_a_mxfp8: mxfp8
  fp4_block16_scale_e4m3: nvfp4

# Quark 0.13 lists these, but cannot export them or cannot read its own export.
unexportable: [mx6, mx9, bfp16, amdfp4_global16, amdfp4_global32]
