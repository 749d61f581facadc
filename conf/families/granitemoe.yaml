title: Granite 3 MoE
model_types: [granitemoe]
extends: mixtral
parts:
  router:
    module: mlp
    norm: post_attention_layernorm
    layers: {router: router}
engines:
  sglang: {reads_kv_scales: false, splits_qkv: true}
