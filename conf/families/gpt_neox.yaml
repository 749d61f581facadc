title: GPT-NeoX and Pythia
model_types: [gpt_neox]
final_norm: final_layer_norm
no_rotation: its norms subtract the mean, which a rotation does not keep
not_smoothed: The MLP has no gate, and a factor cannot pass through its activation.
parts:
  attention:
    module: attention
    norm: input_layernorm
    layers: {query_key_value: qkv, dense: output}
    fed_by: {output: qkv}
    feed: last_rows_of_each_head
  mlp:
    module: mlp
    norm: post_attention_layernorm
    layers: {dense_h_to_4h: up, dense_4h_to_h: down}
