# hyperquant recipe=./recipe.yaml gpu=mi300x engine=vllm task_dir=/srv/example/tasks
description: FP8 weights per channel and activations per token; needs no calibration
model: /srv/example/source
revision: null
scheme: ptpc_fp8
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
  dataset: /srv/example/mine/calibration.jsonl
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
  text: /srv/example/mine/evaluation.txt
  tasks:
  - pick
  limit: null
  num_fewshot: null
  chat_template: false
  batch_size: null
  backend: transformers
  perplexity: null
  max_gap: 0.9
  max_kl: null
