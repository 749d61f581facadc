title: Phi-3.5-MoE
model_types: [phimoe]
extends: mixtral
no_rotation: its norms subtract the mean, which a rotation does not keep
