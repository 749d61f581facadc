title: Hunyuan
model_types: [hunyuan_v1_dense]
extends: llama
engines:
  sglang: {no_exclusions: ["*"], no_overrides: ["*"]}  # It builds the layers without their names.
