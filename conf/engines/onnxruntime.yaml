# A library and not a server, so it has no serve command. Only its CPU provider has been run.
name: onnxruntime
title: ONNX Runtime
version: "1.32.0"

serve:
  command: []

rules:  # The first rule that matches decides; no match means unsupported.
  - {schemes: [int8, fp8], support: weight-only}

kv_cache:
  - {support: unsupported, why: the graph has no KV cache}

attention:
  - {support: unsupported, why: the graph keeps attention in FP32}
