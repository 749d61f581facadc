title: Kimi K2.5
model_types: [kimi_k25]
extends: deepseek_v3
checked_in_vllm:
  depth: matching
  why: vLLM starts only with Kimi's own image processor, which the tiny model lacks.
any_language_model: true
projectors: ["*mm_projector.proj.2"]
