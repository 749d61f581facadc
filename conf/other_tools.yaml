# What other tools' names mean here, for `hyperquant import` and for a plan from a config alone.
# Read from llm-compressor 0.15, compressed-tensors 0.20 and Quark 0.13.

# compressed-tensors' presets, each with its exact equal. They also work as a recipe's scheme, but for INT8: in a
# recipe that is our own int8, with one static scale.
presets:
  FP8: fp8
  FP8_DYNAMIC: ptpc_fp8
  FP8_BLOCK: fp8_block
  MXFP8: mxfp8
  W8A8: ptpc_int8
  INT8: ptpc_int8
  W8A16: int8_wo_128
  W4AFP8: int4_128_fp8
  W4A16: int4_wo_128
  W4A16_ASYM: uint4_wo_128
  MXFP4: mxfp4
  MXFP4A16: mxfp4_weight_only
  NVFP4: nvfp4

# The field's schemes that have no equal here, as patterns. A recipe that names one is told so, and of no likely typo.
schemes_without_equal: ["w[2-8]a*", "nvfp4a16", "mxfp[468][ax]*", "w_*"]

# llm-compressor's modifiers. Any other is refused, as is any key that is not listed here or that has another value.
#   algorithm   Ours of the same name.
#   quantizes   Whether it takes the keys under `quantization` too.
#   carried     Its keys that a recipe has too, each with our name.
#   searches    Its keys that only steer its own code's search. The recipe's comment names them as left out.
#   but         The values of those that change the checkpoint, and so are refused.
#   defaults    Its values for carried keys, where they are not ours.
modifiers:
  QuantizationModifier: {quantizes: true}
  GPTQModifier:
    algorithm: gptq
    quantizes: true
    carried: {dampening_frac: gptq_damping}
    defaults: {dampening_frac: 0.01}
    searches: [actorder]
    but: [group, dynamic, true]
  AWQModifier:
    algorithm: awq
    quantizes: true  # As it did up to 0.10.
    searches: [duo_scaling, n_grid]
  SmoothQuantModifier:
    algorithm: smoothquant
    carried: {smoothing_strength: smoothing_strength}
quantization: [config_groups, scheme, targets, ignore, kv_cache_scheme, observer, weight_observer, input_observer]
# These bear on no result.
idle:
  [block_size, batched_quantization, offload_device, offload_hessians, sequential_targets, sequential_update,
   bypass_divisibility_checks, requires_calibration_data, group, index]
# The observers that take the whole range, as hyperquant does.
observers:
  [minmax, memoryless_minmax, static_minmax, PerTensorMinMaxObserver, PerChannelMinMaxObserver, PerGroupMinMaxObserver,
   PerBlockMXObserver, PerBlock2DMinMaxObserver, PlaceholderObserver]

# The names in Quark's `algo_config`.
quark_algorithms:
  smooth: {algorithm: smoothquant, carried: {alpha: smoothing_strength}}
  autosmoothquant: {algorithm: autosmoothquant}
  awq: {algorithm: awq}
  gptq: {algorithm: gptq, carried: {damp_percent: gptq_damping}}
  gptaq: {algorithm: gptaq}
  qronos: {algorithm: qronos}

# The other ways in which releases are stored, by `quant_algo` or else `quant_method`, each with its layers' schemes.
releases:
  fp8: {"*": fp8}
  fp8_block: {"*": fp8_block}
  fp8_pb_wo: {"*": fp8_block}
  fp8_per_channel_per_token: {"*": ptpc_fp8}
  mxfp8: {"*": mxfp8}
  mxfp4: {experts: mxfp4_weight_only}
  nvfp4: {"*": nvfp4}
  int4_wo_32: {"*": int4_wo_32}
  int4_wo_64: {"*": int4_wo_64}
  int4_wo_128: {"*": int4_wo_128}
