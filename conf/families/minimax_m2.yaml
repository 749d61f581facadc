title: MiniMax M2
model_types: [minimax_m2]
extends: mixtral
engines:
  vllm:
    renamed: {'\.block_sparse_moe\.experts$': .mlp.experts}
  sglang: {splits_qkv: true}
