"""A request in words."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperquant import RequestError
from hyperquant.config.compose import request_from
from hyperquant.config.schema import Recipe
from hyperquant.config.sentence import Reading


def understood(text, *words):
    recipe = request_from([f"quantize={text}", "gpu=mi300x", *words]).recipe
    return recipe.model_dump(mode="json", exclude_defaults=True)


CLAUSES = {
    "fp8 kv_cache": {"kv_cache": "fp8"},
    "exclude lm_head": {"exclude_layers": ["head"]},
    "self_attn in ptpc_fp8": {"layers": {"attention": "ptpc_fp8"}},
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
        ("fp8, exclude lm_head, *router.* and down_proj", {"exclude_layers": ["head", "*router.*", "*down_proj"]}),
        (
            "fp8, mxfp4 for the mlp layers, attention in int8",
            {"layers": {"mlp": "mxfp4", "experts": "mxfp4", "shared_experts": "mxfp4", "attention": "int8"}},
        ),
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
        ("fp8 attention", "`attention in fp8` for those layers alone"),
        ("fp8, only experts in mxfp4", "contradicts"),
        ("fp8, don't quantize attention in int8", "not understood"),
        ("fp8 for mlp but attention", "not understood"),
        ("fp8, attention", "as in `attention in fp8` or `exclude attention`"),
        ("fp8, int8 kv_cache", "The KV cache is either in FP8"),
        ("8-bit", "Say which 8 bits"),
        ("fp4", "mxfp4 or nvfp4"),
        ("int8 weight only", "The schemes for weights alone"),
        ("fp8, down_proj in mxfp4, rest in bf16", "also leaves the rest unquantized"),
        ("fp8 attention", "no scheme. 'fp8 attention' was taken to mean that attention is computed"),
        ("gguf", "gguf q4_k_m"),
        ("int4_gptq", "write recipe=int4_gptq"),
        ("fp8 on an mi300x", "with gpu=mi300x"),
        ("fp8 for vllm", "with engine=vllm"),
        ("weights in int4, activations in fp8", "covers both weights and activations"),
        ("fp8 except kv_cache", "`kv cache in bf16`"),
        ("fp8, evaluate on gsm8k", "recipe.evaluation.tasks"),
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
    assert "scheme: fp8\nkv_cache: fp8\nexclude_layers:\n- head" in done.out


def test_other_formats_are_named_by_their_scheme():
    assert understood("quantize to NF4") == {"scheme": "nf4"}
    assert understood("gguf q4_k_m") == understood("Q4_K_M") == {"scheme": "Q4_K_M", "export": {"format": "gguf"}}


MLP = ["mlp", "experts", "shared_experts"]
JUST_EXPERTS = {"scheme": "mxfp4", "include_layers": ["experts"]}
BUT_ATTENTION = {"scheme": "fp8", "exclude_layers": ["attention"]}
EVERYDAY = {
    "mxfp4 for experts, attention in fp8": JUST_EXPERTS | {"layers": {"attention": "fp8"}},
    "MXFP4 experts with FP8 attention layers": JUST_EXPERTS | {"layers": {"attention": "fp8"}},
    "quantize only the experts to mxfp4": JUST_EXPERTS,
    "mxfp4 for the routed experts only": JUST_EXPERTS,
    "mxfp4, experts only": JUST_EXPERTS,
    "experts in mxfp4, keep the rest in bf16": JUST_EXPERTS,
    "mxfp4 for experts and fp8 for everything else": {"scheme": "fp8", "layers": {"experts": "mxfp4"}},
    "down_proj in fp8, everything else in bf16": {"scheme": "fp8", "include_layers": ["*down_proj"]},
    "*experts in mxfp4": {"scheme": "mxfp4", "include_layers": ["*experts"]},
    "attention and mlp in fp8": {"scheme": "fp8", "include_layers": ["attention", *MLP]},
    "fp8 for q_proj, k_proj and v_proj": {"scheme": "fp8", "include_layers": ["*q_proj", "*k_proj", "*v_proj"]},
    "down_proj in fp8, ffn in mxfp4": {"scheme": "mxfp4", "include_layers": MLP, "layers": {"*down_proj": "fp8"}},
    "experts in mxfp4, mlp in fp8": JUST_EXPERTS | {"layers": {"mlp": "fp8", "shared_experts": "fp8"}},
    "fp8 except attention": BUT_ATTENTION,
    "fp8 for everything but attention": BUT_ATTENTION,
    "gptq and everything except attention in fp8": BUT_ATTENTION | {"algorithm": ["gptq"]},
    "fp8, don't quantize the attention layers": BUT_ATTENTION,
    "fp8, leave attention in full precision": BUT_ATTENTION,
    "mxfp4 but keep attention in fp8": {"scheme": "mxfp4", "layers": {"attention": "fp8"}},
    "fp8 but keep the router and the lm head in bf16": {"scheme": "fp8", "exclude_layers": ["router", "head"]},
    "fp8, skip the last layer": {"scheme": "fp8", "exclude_layers": ["last:1"]},
    "fp8 except for the first two blocks": {"scheme": "fp8", "exclude_layers": ["first:2"]},
    "fp8, exclude layers 0-1": {"scheme": "fp8", "exclude_layers": ["*layers.0", "*layers.1"]},
    "fp8, exclude layers 0 and 31": {"scheme": "fp8", "exclude_layers": ["*layers.0", "*layers.31"]},
    "I want FP8 dynamic": {"scheme": "ptpc_fp8"},
    "convert to ptpc-fp8 format": {"scheme": "ptpc_fp8"},
    "mxfp4 weights only": {"scheme": "mxfp4_weight_only"},
    "4-bit AWQ": {"scheme": "uint4_wo_32", "algorithm": ["awq"]},
    "GPTQ int4 group size 128": {"scheme": "uint4_wo_128", "algorithm": ["gptq"]},
    "fp8 weights and activations with an fp8 kv cache": {"scheme": "fp8", "kv_cache": "fp8"},
    "fp8, fp8 attention computation": {"scheme": "fp8", "attention": "fp8"},
    "fp8, calibrate with my.jsonl": {"scheme": "fp8", "calibration": {"dataset": "my.jsonl"}},
    "fp8, 64 samples of 512 tokens": {"scheme": "fp8", "calibration": {"samples": 64, "seq_len": 512}},
    "fp8 in compressed-tensors": {"scheme": "fp8", "export": {"format": "compressed-tensors"}},
    "fp8, export as compressed tensors": {"scheme": "fp8", "export": {"format": "compressed-tensors"}},
    "q4_k_m, attention in q8_0": {"scheme": "Q4_K_M", "layers": {"attention": "Q8_0"}, "export": {"format": "gguf"}},
}


@pytest.mark.parametrize("text", EVERYDAY)
def test_everyday_phrasings(text):
    assert understood(text) == EVERYDAY[text]


@pytest.mark.parametrize("scheme", ["recipe=mxfp4", "recipe.scheme=mxfp4", "recipe=auto"])
def test_layers_go_on_top_of_a_scheme_from_elsewhere(scheme):
    recipe = understood("attention in fp8", scheme)
    assert (recipe["layers"], "include_layers" in recipe) == ({"attention": "fp8"}, False)


@pytest.mark.parametrize("context", [["recipe=mistral_nemo_fp8", "model=other"], ["recipe=fp8", "params=7b"]])
def test_a_word_means_the_same_whatever_it_extends(context):
    plain = understood("exclude last layer", "recipe=fp8")["exclude_layers"]
    assert understood("exclude last layer", *context)["exclude_layers"][-len(plain) :] == plain


@pytest.mark.parametrize(
    ("text", "taken"),
    [
        ("fp8 attention", "attention is computed in FP8"),
        ("FP8 attn", "attention is computed in FP8"),
        ("attention scheme fp8", "attention is computed in FP8"),
        ("attention in fp8", "the weights of the attention layers"),
        ("fp8 for the attention", "the weights of the attention layers"),
        ("attention: FP8", "the weights of the attention layers"),
        ("fp8 attention only", "the weights of the attention layers"),
        ("fp8 for attention only", "the weights of the attention layers"),
        ("attn only in fp8", "the weights of the attention layers"),
        ("fp8 except attention and mlp in ptpc_fp8", "attention is not quantized at all"),
        ("int4", "uint4_wo_32"),
        ("fp8 weights", "quantizes activations too"),
        ("mxfp4 for experts except the first layer", "not quantized at all"),
        ("exclude lm_head, attention and mlp in int8", "attention is not quantized at all"),
        ("mxfp4 for experts, attention and mixers in int8", "to go with 'attention and mixers in int8'"),
    ],
)
def test_an_ambiguous_phrase_says_how_it_was_taken(text, taken):
    (note,) = Reading(text).notes
    assert taken in note


@pytest.mark.parametrize(
    ("text", "other"),
    [
        ("fp8 attention", {"layers": {"attention": "fp8"}}),
        ("attention in fp8", {"attention": "fp8", "kv_cache": "fp8"}),
    ],
)
def test_the_advised_words_give_the_other_meaning_and_are_not_ambiguous(text, other):
    advised = Reading(text).notes[0].split("`")[-2]
    assert understood(f"mxfp4, {advised}") == {"scheme": "mxfp4"} | other
    assert Reading(advised).notes == []


@pytest.mark.parametrize(
    "form",
    [
        "only weights in {}",
        "quantize just the weights to {}",
        "weights in {} only",
        "weights only in {}",
        "weight-only {}",
        "{} only for weights",
        "{} for weights only",
        "{} weights only",
    ],
)
def test_weights_alone_never_get_a_scheme_with_activations(form):
    for name, scheme in {"mxfp4": "mxfp4_weight_only", "int4": "uint4_wo_32", "int4_wo_64": "int4_wo_64"}.items():
        reading = Reading(form.format(name))
        assert (reading.recipe_keys({}), reading.problems) == ({"scheme": scheme}, [])
    for text in (form.format("int8"), form.format("dynamic fp8"), "int8, only weights"):
        (problem,) = Reading(text).problems
        assert "The schemes for weights alone" in problem.fix


@pytest.mark.parametrize(
    "text", ["kv_cache in bf16", "keep the KV cache in bf16", "keep kv_cache in bf16", "16-bit kv cache"]
)
def test_words_turn_off_a_recipes_kv_cache(text):
    assert Reading(text).recipe_keys({}) == {"kv_cache": None}
    assert "kv_cache" not in understood(text, "recipe=fp8")


PIECES = """fp8 mxfp4 int4 attention mlp experts shared rest everything all first last 2 layers block only just in for
to and , but except keep exclude not bf16 weights gptq kv cache *_proj q_proj . with the"""


@pytest.mark.slow
@given(st.lists(st.sampled_from(PIECES.split()), min_size=1, max_size=8))
def test_any_words_give_a_recipe_or_a_clear_refusal(pieces):
    text = " ".join(pieces)
    reading = Reading(text)
    assert all(problem.fix for problem in reading.problems)
    recipe = Recipe(**reading.recipe_keys({}))
    assert not any(" " in pattern for pattern in (*recipe.include_layers, *recipe.exclude_layers, *recipe.layers))
