title: Hunyuan
model_types: [hunyuan_v1_dense]
extends: llama
