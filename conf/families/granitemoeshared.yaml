title: Granite MoE with a shared expert
model_types: [granitemoeshared]
extends: granitemoe
not_smoothed: The router shares its norm with the experts, and must stay as it is. The shared expert is left alone.
parts:
  shared_experts:
    module: shared_mlp
    norm: post_attention_layernorm
    layers: {input_linear: gate_up, output_linear: down}
