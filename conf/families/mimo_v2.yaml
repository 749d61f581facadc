title: MiMo V2
model_types: [mimo_v2_flash]
extends: mixtral
checked_in_vllm:
  depth: matching
  why: The CPU build has no kernel for values that are narrower than the keys.
parts:
  attention:
    module: self_attn
    norm: input_layernorm
    layers: {q_proj: q, k_proj: k, v_proj: v, o_proj: output}
    fused: [[q, k, v]]
not_smoothed: Its blocks differ in their number of KV heads, so o_proj takes no factor.
engines:
  vllm: {only_unquantized: ["*.mtp.*.o_proj"]}
  sglang:
    draft_module: model.decoder
    rejected_expert_schemes: [mxfp4]  # It takes experts in MXFP4 for those of its own releases, whose scales it widens.
    in_format:
      compressed_tensors: {rejected_schemes: {"*.o_proj": ["*int4_*", nvfp4, "mxfp4*"]}}  # It reads that weight unpacked.
