"""The type that each tensor of a GGUF file gets."""

from plans import plan_of

from hyperquant.formats.gguf.layout import layout_of


def test_rows_that_do_not_divide_by_256_take_wider_gguf_types(model):
    layout = layout_of(plan_of(model(), "recipe=gguf_q4_k_m", "recipe.scheme=Q4_K_S"))
    assert {layer.leaf: kind for layer, kind in layout.types.items() if layer.leaf[0] in "dul"} == {
        "down_proj": "Q4_K",
        "up_proj": "Q5_0",
        "lm_head": "Q8_0",
    }


def test_patterns_become_gguf_tensors(model):
    words = ["recipe.layers={*0.block_sparse_moe:q6_k,lm_head:Q4_0}", "recipe.exclude_layers=[*1.*.v_proj,*embed*]"]
    assert layout_of(plan_of(model("mixtral"), "recipe=gguf_q4_k_m", *words)).overrides == {
        **{f"blk.0.ffn_{name}_exps.weight": "Q8_0" for name in ("gate", "up", "down")},
        "blk.1.attn_v.weight": "BF16",
        "token_embd.weight": "BF16",
        "output.weight": "Q4_0",
    }
