title: Mixtral
model_types: [mixtral]
extends: llama
parts:
  experts:
    module: mlp.experts.*  # The * is an expert's number.
    norm: post_attention_layernorm
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fed_by: {down: up}
  router:
    module: mlp
    norm: post_attention_layernorm
    layers: {gate: router}
engines:
  sglang:
    in_format:
      compressed_tensors: {renamed: {'^model\.': ''}}  # It has another class for Quark's format.
