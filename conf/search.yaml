# recipe=auto. Each quality is a limit on the KL divergence from the source, in nats a token.
qualities: {low: 0.25, medium: 0.1, high: 0.05, maximum: 0.02}

# The algorithms that goal.effort stands for. Those of `medium` are the ones in recipes/auto.yaml.
efforts:
  low: []
  medium: [balance, clip, gptq]
  high: [gradient_balance, online_rotation, two_sided]

# What it chooses among, unless the goal names schemes. From each line it takes the first that suits a layer, since
# the others have the same size and more error.
schemes:
  - [ptpc_fp8, ptpc_int8]
  - [uint4_wo_32, int4_wo_32]
  - [uint4_wo_64, int4_wo_64]
  - [uint4_wo_128, int4_wo_128]
  - [mxfp4_weight_only, mxfp4_fp8, mxfp4]
