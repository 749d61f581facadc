title: Jamba
model_types: [jamba]
extends: llama
checked_in_vllm:
  depth: matching
  why: The CPU build has no kernel for Mamba 1.
final_norm: model.final_layernorm
not_smoothed: Mamba 1 has no norm before x_proj or out_proj.
parts:
  mixer:
    module: mamba
    norm: input_layernorm
    layers: {in_proj: input, x_proj: other, dt_proj: other, out_proj: output}
    reads: {x_proj: null, dt_proj: null}
  mlp: &mlp
    module: feed_forward
    norm: pre_ff_layernorm
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fed_by: {down: up}
    fused: [[gate, up]]
  experts: {<<: *mlp, module: feed_forward.experts.*}
  router:
    module: feed_forward
    norm: pre_ff_layernorm
    layers: {router: router}
engines:
  vllm:
    reads_kv_scales: false
    only_unquantized: ["*.mamba.*"]  # Its Mamba 1 takes no quantized layer.
