title: Granite MoE with a shared expert
model_types: [granitemoeshared]
extends: granitemoe
parts:
  shared_experts:
    module: shared_mlp
    norm: post_attention_layernorm
    layers: {input_linear: gate_up, output_linear: down}
    fed_by: {down: gate_up}
engines:
  sglang: {splits_qkv: true}
