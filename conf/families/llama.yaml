# A family says what each linear layer of a block does. Smoothing and rotation move factors between a norm and the
# layers that read it, which is sound only if this is right.
title: Llama, Mistral, SmolLM and dense Granite
model_types: [llama, mistral, ministral, smollm3, granite]  # config.json's model_type, of the language model.
final_norm: model.norm

parts:  # By role: attention, mixer, mlp, experts, shared_experts or router.
  attention:
    module: self_attn  # Its name inside a block.
    norm: input_layernorm  # Every layer of the part reads it, except the `output` or `down` one, which writes back.
    layers: {q_proj: q, k_proj: k, v_proj: v, o_proj: output}  # Each layer's name, and its projection.
    fed_by: {output: v}  # A factor on a column of the first can be folded into a row of the second.
    fused: [[q, k, v]]  # Engines run these as one layer, so they need one scheme.
  mlp:
    module: mlp
    norm: post_attention_layernorm
    layers: {gate_proj: gate, up_proj: up, down_proj: down}
    fed_by: {down: up}
    fused: [[gate, up]]
