"""`hyperquant plan` with no recipe: the schemes on offer, and the one that it recommends."""

import shlex

import pytest

from hyperquant.config import catalog
from hyperquant.core.conf import names_in


@pytest.mark.slow
def test_with_no_recipe_every_scheme_is_weighed(plan, cli):
    answer = plan("gpu=mi300x", "params=7b")
    options = {option["name"]: option for option in answer["options"]}
    assert list(options) == ["source", *catalog.schemes()]
    assert (answer["recommended"], options["mxfp4"]["support"]) == ("ptpc_fp8", "emulated")
    in_gguf = {option["name"]: option for option in plan("gpu=mi300x", "params=7b", "engine=llamacpp")["options"]}
    assert list(in_gguf) == ["source", *catalog.formats()["gguf"].schemes]
    assert in_gguf["Q8_0"]["bits_per_weight"] == pytest.approx(8.5, abs=0.02)
    assert options["source"]["estimated_tokens_per_second"] == pytest.approx(5300 / 14, rel=0.04)
    assert [plan("gpu=t4", "params=16b", f"tp={tp}")["recommended"] for tp in (1, 2)] == ["uint4_wo_32", "ptpc_int8"]
    assert plan("gpu=t4", "params=70b")["recommended"] is None
    assert plan("gpu=t4", "params=7b", "engine=llamacpp")["recommended"] == "Q8_0"
    assert "An estimate" in cli("plan", "gpu=t4", "params=7b").out


@pytest.mark.parametrize("gpu", names_in("gpu"))
@pytest.mark.slow
def test_the_recommended_command_is_supported(gpu, plan, model):
    advice = plan(f"gpu={gpu}", f"model={model()}")["advice"]
    assert plan(*shlex.split(advice.partition("hyperquant ")[2]))["supported"]


@pytest.mark.parametrize("engine", ["sglang", "llamacpp", "transformers"])
def test_each_engine_gets_a_recommendation(engine, plan, model):
    advice = plan("gpu=h100", f"engine={engine}", f"model={model()}")["advice"]
    assert plan(*shlex.split(advice.partition("hyperquant ")[2]))["supported"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "scheme"),
    [(["gpu=t4", "params=16b"], "uint4_wo_32"), (["gpu=mi300x", "params=250b", "engine=sglang"], "int4_wo_32")],
)
def test_the_advice_for_any_int4_scheme_is_gptq(words, scheme, plan):
    answer = plan(*words)
    assert answer["recommended"] == scheme
    assert "recipe=int4_gptq" in answer["advice"]
