title: LFM2
model_types: [lfm2]
final_norm: model.embedding_norm
parts:
  attention:
    module: self_attn
    norm: operator_norm
    layers: {q_proj: q, k_proj: k, v_proj: v, out_proj: output}
    fed_by: {output: v}
    fused: [[q, k, v]]
  mixer:
    module: conv
    norm: operator_norm
    layers: {in_proj: input, out_proj: output}
    fed_by: {output: input}
    feed: middle_rows  # The gate that multiplies the convolution's output.
  mlp:
    module: feed_forward
    norm: ffn_norm
    layers: {w1: gate, w3: up, w2: down}
    fed_by: {down: up}
    fused: [[gate, up]]
engines:
  vllm: {no_overrides: ["*.conv.in_proj"], reads_kv_scales: false}
