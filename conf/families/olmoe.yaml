title: OLMoE
model_types: [olmoe]
extends: mixtral
