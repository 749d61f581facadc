# hyperquant recipe=granite_fp8 gpu=mi355x
description: Granite 4.0 H Small in FP8, with an FP8 KV cache
model: ibm-granite/granite-4.0-h-small
scheme: fp8
kv_cache: fp8
min_kv_scale: 0.01
exclude_layers: ["*router.*", "*lm_head*"]
calibration: {dataset: pileval, samples: 128, seq_len: 512, batch_size: 16}
evaluation:
  text: general
  tasks: [gsm8k, ifeval]
  chat_template: null  # IFEval gets the chat template, and GSM8K does not.
  backend: auto        # vLLM if it is installed and can serve both models here, and else transformers.
