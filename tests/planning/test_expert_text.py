"""What the plan says of each expert's share of the calibration text."""

from pathlib import Path

import pytest
from frontier import write_model
from tiny_families import FAMILIES, save_family

from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.folder import read_folder

TUNED = ("recipe=mxfp4_moe_tuned", "gpu=mi355x", "gpu.memory_gb=null")


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """DeepSeek V3's widths: each token goes to 8 of 256 experts, of 7,168 by 2,048."""
    return f"model={write_model(tmp_path_factory.mktemp('deepseek') / 'model', num_hidden_layers=4)}"


def test_the_plan_states_an_experts_tokens_and_the_samples_that_would_be_enough(plan, cli, deepseek):
    expected = {"tokens": 512, "pooled_tokens": 7168, "columns_alone": 2048, "samples_needed": 256}
    assert plan(*TUNED, deepseek)["expert_text"] == expected
    assert "recipe.calibration.samples=256" in cli("plan", *TUNED, deepseek).out

    enough = cli("plan", *TUNED, deepseek, "recipe.calibration.samples=256").out
    assert "2,048 calibration tokens" in enough
    assert "recipe.calibration.samples=" not in enough


def test_an_algorithm_that_does_not_pool_needs_text_for_the_widest_layer(plan, deepseek):
    text = plan(*TUNED, deepseek, "recipe.algorithm=gptaq")["expert_text"]
    assert (text["pooled_tokens"], text["columns_alone"], text["samples_needed"]) == (0, 7168, 896)


def test_it_says_nothing_where_no_expert_learns_from_text(plan, deepseek, model):
    assert "expert_text" not in plan(*TUNED, deepseek, "recipe.algorithm=null")
    assert "expert_text" not in plan("recipe=int4_gptq", "gpu=mi355x", f"model={model()}")


@pytest.mark.slow
def test_the_config_of_every_family_with_experts_says_how_many_a_token_gets():
    for name in FAMILIES:
        source = read_folder(save_family(Path(name), name))
        if any(layer.expert for layer in anatomy_of(source).layers):
            assert source.experts_per_token, name
