title: LFM2 MoE
model_types: [lfm2_moe]
extends: lfm2
parts:
  experts:
    module: feed_forward.experts.*
    norm: ffn_norm
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fed_by: {down: up}
  router:
    module: feed_forward
    norm: ffn_norm
    layers: {gate: router}
engines:
  vllm: {no_overrides: ["*.conv.in_proj"], reads_kv_scales: false}
  sglang:
    splits_qkv: true
    renamed: {'\.w1$': .gate_proj, '\.w3$': .up_proj, '\.w2$': .down_proj}
