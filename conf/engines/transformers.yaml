# Read from quantizers/quantizer_quark.py, which builds Quark's own layers and so needs amd-quark.
# The rules for dense layers were confirmed by loading each scheme on a CPU.
name: transformers
title: transformers
version: "5.27.1"

serve:
  command: [transformers, serve, "{model}"]
  trust_remote_code: [--trust-remote-code]
  fp32: [--dtype, float32]

quantized_head: true
quantized_routers: true
fp8_groups: {short_blocks: false}

rules:  # The first rule that matches decides; no match means unsupported.
  - {schemes: [nf4], layers: dense, support: weight-only}
  - {schemes: [nf4], support: unsupported, why: "bitsandbytes replaces only linear layers, so exclude *experts*"}
  - layers: experts
    support: unsupported
    why: from_pretrained leaves quantized experts unloaded, with no error
  - schemes: [nvfp4, int4_fp8]
    support: unsupported
    why: the loader has no names for a second stage of scales
  - {schemes: [mxfp8], support: unsupported, why: Quark's layers cannot decode FP8 in groups}
  - {schemes: [fp8], gpus: [gfx942], support: native}
  - support: emulated
    why: Quark's layers dequantize their weights at every step

kv_cache:
  - {support: emulated, why: keys and values are rounded to FP8 but cached in 16 bits}

attention:
  - {support: unsupported, why: the loader has no name for the probabilities' scale}
