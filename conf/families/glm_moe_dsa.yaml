title: GLM-5
model_types: [glm_moe_dsa]
extends: deepseek_v32
checked_in_vllm:
  depth: matching
  why: The CPU build has no kernel for sparse attention.
# SGLang's class for its MTP block translates the names in `exclude` by itself, so it needs no `also_excluded`.
engines:
  sglang:
    rejected_shared_experts: [partly excluded, quantized alone]  # It fuses them where there are 256 routed ones.
    in_format:
      compressed_tensors:
        draft_module: model.decoder
        rejected_shared_experts: [in another scheme]
        also_excluded: {'\.eh_proj$': 're:model[.]decoder[.]'}  # Its name for the MTP block.
