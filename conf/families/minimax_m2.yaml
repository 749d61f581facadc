title: MiniMax M2
model_types: [minimax_m2]
extends: mixtral
checked_in_vllm:
  depth: matching
  why: The CPU build has no kernel for its router.
engines:
  vllm:
    renamed: {'\.block_sparse_moe\.experts$': .mlp.experts}
  sglang: {splits_qkv: true}
