title: Mistral Small 4
model_types: [mistral4]
extends: deepseek_v2
checked_in_vllm:
  depth: none
  why: vLLM has no class for this language model's type.
