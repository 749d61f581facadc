title: Gemma 4
model_types: [gemma4, gemma4_text]
extends: gemma2
norm_offset: 0
defaults: {}
blocks_sharing_kv: num_kv_shared_layers
not_smoothed: >-
  Values are normalised after v_proj, so o_proj has nothing to take a factor. The layers for per-block inputs read no
  norm.
parts:
  attention:
    module: self_attn
    norm: input_layernorm
    layers: {q_proj: q, k_proj: k, v_proj: v, o_proj: output}
    fused: [[q, k, v]]
  mlp:
    module: ""
    norm: pre_feedforward_layernorm
    layers:
      {mlp.gate_proj: gate, mlp.up_proj: up, mlp.down_proj: down, per_layer_input_gate: other, per_layer_projection: other}
    reads: {per_layer_input_gate: null, per_layer_projection: null}
    fed_by: {down: up}
    fused: [[gate, up]]
  experts:
    module: experts.*
    norm: pre_feedforward_layernorm_2
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fed_by: {down: up}
  router:
    module: router
    layers: {proj: router}
engines:
  vllm:
    rules:
      - schemes: [mxfp4]
        layers: experts
        gpus: [gfx950]
        support: emulated
        why: AITER's MXFP4 kernels lack this model's activation, gelu_tanh, so weights are dequantized at every step
    also_named: &keys_as_values {'\.k_proj$': .v_proj}  # A block with no v_proj uses its keys as values.
  sglang:
    also_named: *keys_as_values
    splits_qkv: true
    renamed: {'(\d)\.experts$': '\1.moe.experts'}
    also_excluded: {'^model\.(vision|audio)_tower\.': 're:model[.]\1_tower[.]'}  # It fuses the towers' layers.
    builds_unread_kv: true
