# The algorithms, by stage. Each name is a file in hyperquant/quantize/algorithms/, which declares what it needs.
# A recipe lists at most one from each stage, in this order, since a later stage builds on the earlier ones.
stages:
  rotation: [rotation]
  smoothing: [smoothquant, autosmoothquant, awq, balance, gradient_balance]
  online_rotation: [online_rotation]
  scale_search: [clip]
  error_feedback: [gptq, gptaq, qronos, two_sided]

aliases: {quarot: rotation, yaqa: two_sided}
