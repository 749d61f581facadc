# Everyday words for layers, each with the module name that it stands for in a request in words:
# quantize="exclude head" means the pattern *lm_head. This file describes no family.
attention: self_attn
head: lm_head
routers: router
mlps: mlp
moe: experts
