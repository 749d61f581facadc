title: ERNIE 4.5
model_types: [ernie4_5]
extends: llama
