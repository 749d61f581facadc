# What differs from ../transformers.yaml when transformers loads compressed-tensors.
# Read from quantizers/quantizer_compressed_tensors.py and integrations/compressed_tensors.py. Each scheme was loaded
# and run on a CPU, in dense layers and in experts, with compressed-tensors 0.17.
kv_projections: [k, v]

rules:
  - schemes: [fp8, ptpc_fp8, "int4_wo_*", mxfp4, mxfp4_weight_only]
    layers: experts
    support: emulated
    why: experts are widened to 16 bits as they load, and their inputs are not rounded
  - layers: experts
    support: unsupported
    why: from_pretrained decodes experts only from one scale for each tensor, row or group
  - schemes: [fp8, ptpc_fp8, fp8_block, mxfp8, int8, ptpc_int8, "*_wo_*", int4_128_fp8, mxfp4, mxfp4_weight_only, nvfp4]
    support: emulated
    why: the weights are widened to 16 bits on the first step, so only the files are smaller

attention: []
