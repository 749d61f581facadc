title: Phi-3 and Phi-4
model_types: [phi3]
extends: llama
not_smoothed: q, k and v are one layer, so o_proj's factors are not moved there.
qkv_in_order: true
parts:
  attention:
    module: self_attn
    norm: input_layernorm
    layers: {qkv_proj: qkv, o_proj: output}
  mlp:
    module: mlp
    norm: post_attention_layernorm
    layers: {gate_up_proj: gate_up, down_proj: down}
    fed_by: {down: gate_up}
