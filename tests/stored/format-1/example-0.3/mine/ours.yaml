description: FP8, with the MLPs in MXFP4
extends: team
layers: {"*mlp": mxfp4}
exclude_layers: ["model.layers.0.self_attn.o_proj"]
