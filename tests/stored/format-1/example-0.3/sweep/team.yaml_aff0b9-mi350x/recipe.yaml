# hyperquant recipe=./recipe.yaml gpu=mi350x engine=vllm task_dir=../../tasks
description: FP8 weights per channel and activations per token; needs no calibration
model: ../../source
revision: null
scheme: mxfp4
kv_cache: null
min_kv_scale: 0.0
attention: null
algorithm: []
exclude_layers: []
layers: {}
template:
  kv_layers: []
  q_layers: []
calibration:
  samples: 4
  seq_len: 256
  seed: 0
  subset: null
  split: null
  column: null
  dataset: ../../mine/calibration.jsonl
  batch_size: 16
device: auto
export:
  format: safetensors
evaluation:
  samples: 4
  seq_len: 32
  seed: 0
  subset: null
  split: null
  column: null
  text: ../../mine/evaluation.txt
  tasks:
  - pick
  limit: null
  num_fewshot: null
  chat_template: null
  batch_size: null
  backend: auto
  perplexity: null
  max_gap: 0.9
  max_kl: null
digests:
  model: c3dfe49f9743f984d8f6dfe6309703a0
  calibration: b6888bc734b59ab95f03167e5e71a5f6
  evaluation: 3cad8d12a002d91d27b17face2b6fc64
  tasks:
    pick: 0b8d8a7b06eedcb2cf562fe6a178b103
