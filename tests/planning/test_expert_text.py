"""What the plan says of each expert's share of the calibration text."""

from pathlib import Path

import pytest
from frontier import write_model
from tiny_families import FAMILIES, save_family

from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.folder import read_folder

TUNED = ("recipe=mxfp4_moe_tuned", "gpu=mi355x", "gpu.memory_gb=null", "recipe.calibration.seq_len=256")


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """DeepSeek V3's widths: each token goes to 8 of 256 experts, of 7,168 by 2,048."""
    return f"model={write_model(tmp_path_factory.mktemp('deepseek') / 'model', num_hidden_layers=4)}"


def test_the_plan_states_an_experts_tokens_and_the_samples_that_would_be_enough(plan, cli, deepseek):
    expected = {
        "tokens": 512,
        "general_samples": 0,
        "pooled_tokens": 7168,
        "columns_alone": 2048,
        "samples_needed": 256,
    }
    assert plan(*TUNED, deepseek)["expert_text"] == expected
    assert "recipe.calibration.samples=256" in cli("plan", *TUNED, deepseek).out

    enough = cli("plan", *TUNED, deepseek, "recipe.calibration.samples=256").out
    assert "2,048 calibration tokens" in enough
    assert "recipe.calibration.samples=" not in enough


def test_general_text_that_is_added_to_a_data_set_is_stated_and_counted(plan, cli, deepseek, text):
    words = (*TUNED, deepseek, text[0])
    stated = plan(*words)["expert_text"]
    assert (stated["general_samples"], stated["tokens"], stated["samples_needed"]) == (64, 1024, 192)
    assert "64 samples of the built-in general text" in " ".join(cli("plan", *words).out.split())
    assert plan(*words, "recipe.calibration.general_samples=0")["expert_text"]["tokens"] == 512


def test_an_algorithm_that_does_not_pool_needs_text_for_the_widest_layer(plan, deepseek):
    text = plan(*TUNED, deepseek, "recipe.algorithm=gptaq")["expert_text"]
    assert (text["pooled_tokens"], text["columns_alone"], text["samples_needed"]) == (0, 7168, 896)


def test_it_says_nothing_where_no_expert_learns_from_text(plan, deepseek, model):
    assert "expert_text" not in plan(*TUNED, deepseek, "recipe.algorithm=null")
    assert "expert_text" not in plan("recipe=int4_gptq", "gpu=mi355x", f"model={model()}")


def test_it_names_the_layer_that_keeps_the_experts_input_from_being_balanced(cli, deepseek):
    assert "is not balanced, since model.layers.3.mlp.shared_experts" in cli("plan", *TUNED, deepseek).out
    for words in ("recipe.include_layers=[experts,shared_experts]", "recipe.algorithm=gptq"):
        assert "is not balanced" not in cli("plan", *TUNED, deepseek, words).out


@pytest.mark.slow
def test_in_every_family_with_experts_a_token_reads_only_some_of_them(plan):
    for name in FAMILIES:
        source = read_folder(save_family(Path(name), name))
        anatomy = anatomy_of(source)
        if experts := [layer for layer in anatomy.layers if layer.role == "experts"]:
            count = len({layer.expert.number for layer in experts})
            idle = (1 - source.experts_per_token / count) * sum(layer.elements for layer in experts)
            speed = plan("gpu=mi300x", f"model={name}")["options"][0]["estimated_tokens_per_second"]
            assert 0 < 5300e9 / speed <= 1.001 * (source.stored_bytes - 2 * idle), name
