title: Falcon-H1
model_types: [falcon_h1]
extends: llama
final_norm: model.final_layernorm
not_smoothed: If config.json turns mamba_rms_norm off, no norm comes before Mamba's out_proj.
parts:
  mixer:
    module: mamba
    norm: input_layernorm  # Attention and Mamba run side by side.
    layers: {in_proj: input, out_proj: output}
    reads: {out_proj: mamba.norm}
  mlp:
    module: feed_forward
    norm: pre_ff_layernorm
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fed_by: {down: up}
    fused: [[gate, up]]
engines:
  vllm:
    renamed: {'\.self_attn\.': ., '\.layers\.\d+\.mamba\.': '.{second_number}.mixer.'}
  sglang:
    renamed: {'\.mamba\.': .mixer., '\.feed_forward\.': .mlp.}
    rejected_schemes: {"*.mamba.*": ["*"]}  # It builds them unquantized.
    no_exclusions: ["*.self_attn.*"]  # It builds them without their names.
    no_overrides: ["*.self_attn.*"]
