# Read from common/arg.cpp, tools/server/, conversion/base.py, which has no reader for Quark checkpoints, and
# src/llama-quant.cpp. ROCm needs no setting, and layers are spread over all GPUs by default.
name: llamacpp
title: llama.cpp
version: f5e6915c2

serve:
  command: [llama-server, --model, "{model}"]
  context: [--ctx-size, "{context}"]
  listen: [--host, "{host}", --port, "{port}", --offline, --no-webui]
  # Its context is the sum over all slots.
  bench: [--parallel, "{streams}", --ctx-size, "{total_context}", --no-cache-prompt, --cache-ram, "0"]
  generator: guidellm

has_setup: true
quantized_head: true

rules:  # The first rule that matches decides; no match means unsupported.
  - {schemes: [F32, F16, BF16], support: native}
  - {schemes: ["Q[1-8]_*", "[IT]Q[1-4]_*", MXFP4_MOE], support: weight-only}
  - {support: unsupported, why: it loads GGUF files and not Quark checkpoints}

kv_cache:
  - {support: unsupported, why: its cache types are chosen when serving and take no scales}

attention:
  - {support: unsupported, why: it has no FP8 attention}
