# Everyday words for layers, each with the roles that it stands for in a request in words:
# quantize="exclude head" means exclude_layers=[head]. This file describes no family.
# A word's own role comes first. Those after it give way to a clause that names them.
attention: [attention]
mixer: [mixer]
mixers: [mixer]
mlp: &mlp [mlp, experts, shared_experts]  # In a mixture of experts, they are the MLP.
mlps: *mlp
experts: [experts]
routed experts: [experts]
moe: [experts]
shared expert: [shared_experts]
shared experts: [shared_experts]
shared_experts: [shared_experts]
router: [router]
routers: [router]
head: [head]
