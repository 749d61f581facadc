"""A request in words."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperquant import RequestError
from hyperquant.config.compose import request_from


def understood(text, *words):
    recipe = request_from([f"quantize={text}", "gpu=mi300x", *words]).recipe
    keys = recipe.model_dump(mode="json", exclude_defaults=True)
    for section, key in (("calibration", "dataset"), ("evaluation", "text")):
        if keys[section][key] == "general":
            del keys[section][key]
        if not keys[section]:
            del keys[section]
    return keys


CLAUSES = {
    "fp8 kv_cache": {"kv_cache": "fp8"},
    "exclude lm_head": {"exclude_layers": ["*lm_head"]},
    "self_attn in ptpc_fp8": {"layers": {"*self_attn": "ptpc_fp8"}},
    "use GPTQ": {"algorithm": ["gptq"]},
    "calibrate on ~/Données/a=b.jsonl": {"calibration": {"dataset": "~/Données/a=b.jsonl"}},
    "accept up to 5% relative eval gap": {"evaluation": {"max_gap": 0.05}},
    "min_kv_scale 0.01": {"min_kv_scale": 0.01},
}


@pytest.mark.slow
@given(st.lists(st.sampled_from(list(CLAUSES)), unique=True), st.sampled_from([", ", "; ", " and ", ". ", " with "]))
def test_clauses_combine_in_any_order(clauses, separator):
    expected = {key: value for clause in clauses for key, value in CLAUSES[clause].items()}
    assert understood(separator.join([*clauses, "mxfp4 global scheme"])) == expected | {"scheme": "mxfp4"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Quantize the model to W_FP8_A_FP8.", {}),
        ("fp8 with an FP8 KV cache and fp8 attention", {"kv_cache": "fp8", "attention": "fp8"}),
        ("scheme=fp8, kv cache: fp8", {"kv_cache": "fp8"}),
        ("fp8, exclude lm_head, *router.* and down_proj", {"exclude_layers": ["*lm_head", "*router.*", "*down_proj"]}),
        ("fp8, mxfp4 for the mlp layers, attention in int8", {"layers": {"*mlp": "mxfp4", "*self_attn": "int8"}}),
        ("fp8, gptq and quarot", {"algorithm": ["rotation", "gptq"]}),
        (
            "fp8, 1,024 samples of pileval, seq_len 512",
            {"calibration": {"samples": 1024, "seq_len": 512, "dataset": "pileval"}},
        ),
        ("fp8, max gap 0.5%", {"evaluation": {"max_gap": 0.005}}),
        ("fp8, max_gap=0.02", {"evaluation": {"max_gap": 0.02}}),
    ],
)
def test_phrasings(text, expected):
    assert understood(text) == {"scheme": "fp8"} | expected


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("fp8, no kv cache", "'no kv cache' is a negation"),
        ("fp8 without fp8 kv_cache", "negation"),
        ("fp8, don't exclude lm_head", "negation"),
        ("fp8, exclude none", "negation"),
        ("fp8, make it fast", "'make it fast' is not understood"),
        ("fp8, exclude lm_head, quickly", "'quickly' is not understood"),
        ("fp8, int8 kv cache", "not understood"),
        ("fp8, kv cache in int8", "not understood"),
        ("fp8, max gap 2", "not understood"),
        ("fp8, gptk", "Did you mean gptq"),
        ("fp8, mxfp4", "contradicts"),
        ("fp8, 0 samples", "calibration.samples"),
        ("fp8 kv_cache", "names no scheme"),
    ],
)
@pytest.mark.slow
def test_nothing_is_dropped(text, reason):
    with pytest.raises(RequestError, match=reason):
        understood(text)


def test_words_extend_a_recipe_and_overrides_come_last():
    recipe = understood("exclude down_proj, 8 samples", "recipe=fp8", "recipe.calibration.samples=9")
    assert (recipe["kv_cache"], recipe["exclude_layers"], recipe["calibration"]["samples"]) == (
        "fp8",
        ["*down_proj"],
        9,
    )


def test_words_add_to_a_recipes_exclusions():
    assert understood("exclude down_proj", "recipe=granite_fp8")["exclude_layers"] == [
        "*router.*",
        "*lm_head*",
        "*down_proj",
    ]


@pytest.mark.slow
def test_the_recipe_is_shown_and_run(cli, model, text):
    done = cli("quantize=fp8 global scheme, fp8 kv_cache, exclude lm_head", "gpu=mi300x", f"model={model()}", *text)
    assert done.code == 0
    assert "scheme: fp8\nkv_cache: fp8\nexclude_layers:\n- '*lm_head'" in done.out


def test_other_formats_are_named_by_their_scheme():
    assert understood("quantize to NF4") == {"scheme": "nf4"}
    assert understood("gguf q4_k_m") == understood("Q4_K_M") == {"scheme": "Q4_K_M", "export": {"format": "gguf"}}
