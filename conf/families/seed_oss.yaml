title: Seed-OSS
model_types: [seed_oss]
extends: llama
