title: Granite 3 MoE
model_types: [granitemoe]
extends: mixtral
parts:
  router:
    module: mlp
    norm: post_attention_layernorm
    layers: {router: router}
engines:
  sglang: {splits_qkv: true}
