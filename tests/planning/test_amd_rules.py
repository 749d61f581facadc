"""What the plan refuses because an engine would compute it wrongly or slowly on AMD Instinct, most of all ATOM."""

import pytest
import releases
from family_runs import verdict_on
from helpers import config_of, tensors_in, text_of
from tiny_families import VARIANTS, save_family

import hyperquant
from hyperquant.config.catalog import name_of
from hyperquant.model.expansion.quark import scheme_of


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return releases.save(tmp_path_factory.mktemp("deepseek"), "DeepSeek-V3")


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["recipe=int4_moe", "gpu=mi300x"], "takes integer weights for BF16"),
        (["recipe=ptpc_int8"], "takes integer weights for BF16"),
        (["recipe=fp8", "gpu=mi300x"], "does not double the input scales"),
        (["recipe.scheme=nvfp4"], "would take these layers for another scheme"),
        (["gpu=h100"], "made for AMD Instinct"),
        (["recipe.export.format=compressed-tensors"], "ATOM does not load compressed-tensors"),
        (["recipe.layers={mtp: mxfp4}"], "the inputs of the main scheme, ptpc_fp8"),
    ],
)
def test_what_atom_would_compute_wrongly_is_refused(words, reason, deepseek):
    assert reason in text_of(verdict_on(deepseek, "engine=atom", *words).refusals)


def test_a_model_that_atom_has_no_class_for_is_refused(model):
    assert "no class for Phi3ForCausalLM" in text_of(verdict_on(model("phi3"), "engine=atom").refusals)


def test_inputs_are_not_rotated_for_atom(model):
    verdict = verdict_on(model("llama"), "engine=atom", recipe="mxfp4_tuned")
    assert (verdict.reasons, verdict.plan.rotated_inputs) == ([], frozenset())
    assert "online_rotation" in text_of(verdict.warnings)


@pytest.mark.slow
def test_the_experts_scheme_is_the_main_one_and_the_cache_has_no_scales(model, text):
    words = ["engine=atom", "recipe.layers={experts: mxfp4}", "recipe.kv_cache=fp8", "tp=2", "context=256", *text]
    result = hyperquant.run("ptpc_fp8", "mi355x", model=model("mixtral"), overrides=words)

    assert name_of(scheme_of(config_of(result.model_path)["quantization_config"]["global_quant_config"])) == "mxfp4"
    assert not any(name.endswith("output_scale") for name in tensors_in(result.model_path))
    assert result.serve_command == (
        f"python -m atom.entrypoints.openai_server --model {result.model_path} --host 127.0.0.1 --server-port 8000 "
        "--kv_cache_dtype fp8 --tensor-parallel-size 2 --max-model-len 256"
    )


@pytest.mark.parametrize(
    ("family", "scheme", "is_emulated"),
    [
        ("gemma4", "mxfp4", True),
        ("mixtral", "mxfp4", False),
        ("mixtral", "mxfp4_fp8", True),
        ("gpt_oss", "mxfp4_fp8", False),
    ],
)
def test_vllms_kernels_for_experts_take_only_some_activations(family, scheme, is_emulated, tmp_path):
    changes = VARIANTS["gemma4 with experts"][1] if family == "gemma4" else {}
    verdict = verdict_on(save_family(tmp_path, family, **changes), f"recipe.scheme={scheme}", recipe="mxfp4_moe")
    assert ("for experts is emulated on mi355x" in text_of(verdict.refusals)) == is_emulated
