title: GLM-4.5 to GLM-4.7
model_types: [glm4_moe]
extends: mixtral
parts:
  shared_experts:
    module: mlp.shared_experts
    norm: post_attention_layernorm
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fed_by: {down: up}
    fused: [[gate, up]]
engines:
  sglang:
    draft_module: model.decoder
    # It fuses them whatever the config says.
    rejected_shared_experts: [excluded, partly excluded, quantized alone, in another scheme]
    also_excluded: {'\.eh_proj$': 're:model[.]decoder[.]'}  # Its name for the MTP block.
