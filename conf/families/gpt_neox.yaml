title: GPT-NeoX and Pythia
model_types: [gpt_neox]
final_norm: final_layer_norm
no_rotation: its norms subtract the mean, which a rotation does not keep
not_smoothed: >-
  The MLP has no gate, and a factor cannot pass through its activation. The rows of q, k and v alternate, so the
  factors of attention's output are not moved there.
parts:
  attention:
    module: attention
    norm: input_layernorm
    layers: {query_key_value: qkv, dense: output}
  mlp:
    module: mlp
    norm: post_attention_layernorm
    layers: {dense_h_to_4h: up, dense_4h_to_h: down}
