# The algorithms, by stage. Each name is a file in hyperquant/quantize/algorithms/.
# A recipe lists at most one from each stage, in this order, since a later stage builds on the earlier ones.
# `Declaration`, in hyperquant/config/catalog.py, explains the keys.
stages:
  rotation:
    rotation:
      paper: "QuaRot: Outlier-Free 4-Bit Inference in Rotated LLMs (Ashkboos et al., 2024), arXiv:2404.00456"
      needs_family: true
      rotates: true
      suits_two_stages: true
      can_be_shared: true
  smoothing:
    smoothquant:
      paper: "SmoothQuant: Accurate and Efficient Post-Training Quantization (Xiao et al., 2022), arXiv:2211.10438"
      needs_text: true
      passes: 2
      needs_family: true
      suits_two_stages: true
    autosmoothquant:
      paper: "Quark's extension of SmoothQuant (Xiao et al., 2022), arXiv:2211.10438"
      needs_text: true
      passes: 30
      needs_family: true
      rounds_with_quark: true
    awq:
      paper: "AWQ: Activation-aware Weight Quantization (Lin et al., 2023), arXiv:2306.00978"
      needs_text: true
      passes: 40
      needs_family: true
      rounds_with_quark: true
    balance:
      paper: "hyperquant's variant of SmoothQuant (Xiao et al., 2022), arXiv:2211.10438"
      needs_text: true
      passes: 1
      needs_family: true
      is_optional: true
      balances_powers: true
      balances_experts: true
      suits_two_stages: true
      can_be_shared: true
    gradient_balance:
      paper: "hyperquant's variant of SmoothQuant (Xiao et al., 2022), arXiv:2211.10438"
      needs_text: true
      passes: 3
      needs_gradients: true
      needs_family: true
      is_optional: true
      balances_experts: true
      suits_two_stages: true
      can_be_shared: true
  online_rotation:
    online_rotation:
      paper: "After MR-GPTQ (Egiazarian et al., 2025), arXiv:2509.23202"
      rotates_inputs: true
      suits_two_stages: true
      can_be_shared: true
  scale_search:
    clip:
      paper: "After the clipping search in AWQ (Lin et al., 2023), arXiv:2306.00978"
      needs_algorithm: gptq
      suits_nvfp4: true
      can_be_shared: true
  error_feedback:
    gptq:
      paper: "GPTQ: Accurate Post-Training Quantization (Frantar et al., 2022), arXiv:2210.17323"
      needs_text: true
      passes: 1
      needs_hessians: true
      pools_experts: true
      suits_nvfp4: true
      can_be_shared: true
    gptaq:
      paper: "GPTAQ (Li et al., 2025), arXiv:2504.02692"
      needs_text: true
      passes: 10
      needs_hessians: true
      needs_source_activations: true
      rounds_with_quark: true
      unsuited_weights: [fp6_e2m3, fp6_e3m2]
    qronos:
      paper: "Qronos: Correcting the Past by Shaping the Future (Zhang et al., 2025), arXiv:2505.11695"
      needs_text: true
      passes: 10
      needs_hessians: true
      needs_source_activations: true
      rounds_with_quark: true
      unsuited_weights: [fp6_e2m3, fp6_e3m2]
    two_sided:
      paper: "After YAQA: Model-Preserving Adaptive Rounding (Tseng et al., 2025), arXiv:2505.22988"
      needs_text: true
      passes: 7
      needs_gradients: true
      pools_experts: true
      suits_nvfp4: true
      can_be_shared: true

aliases: {quarot: rotation, yaqa: two_sided}
