title: SmolVLM and Idefics3
model_types: [idefics3, smolvlm]
extends: llama
checked_on: [HuggingFaceTB/SmolVLM-256M-Instruct]
any_language_model: true
projectors: ["*connector.modality_projection.proj"]
