title: MiniMax M2
model_types: [minimax_m2]
extends: mixtral
