title: Phi-3 and Phi-4
model_types: [phi3]
extends: llama
qkv_in_order: true
parts:
  attention:
    module: self_attn
    norm: input_layernorm
    layers: {qkv_proj: qkv, o_proj: output}
    fed_by: {output: qkv}
  mlp:
    module: mlp
    norm: post_attention_layernorm
    layers: {gate_up_proj: gate_up, down_proj: down}
    fed_by: {down: gate_up}
engines:
  vllm: {no_overrides: ["*.qkv_proj", "*.gate_up_proj"]}
  sglang: {splits_gate_up: true}
