"""The search's estimate of what rounding each layer costs."""

import json
import shutil

import pytest
from helpers import edit_tensors
from plans import search_plan_of

from hyperquant.core import cache
from hyperquant.core.files import read_checked


def test_the_layer_that_matters_most_gets_the_bits(searched, model, tmp_path):
    source = shutil.copytree(model("mistral"), tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors["model.layers.1.self_attn.o_proj.weight"].mul_(12))
    budget = search_plan_of(source, "recipe.goal.schemes=[uint4_wo_32,ptpc_fp8]").export_bytes + 7500
    words = ["recipe.goal.schemes=[uint4_wo_32,ptpc_fp8]", f"recipe.goal.max_gb={budget / 1e9}"]
    wider = [group for group in searched(source, *words).search.sensitivity if group.chosen != "uint4_wo_32"]
    assert [(group.block, group.layers) for group in wider] == [(1, "self_attn o")]


def estimate_over_measured(searched, source, scheme):
    words = ["recipe.algorithm=null", f"recipe.goal.schemes=[{scheme}]"]
    before = set(cache.cache_folder().glob("sensitivity/*[!k]"))
    budget = search_plan_of(source, *words).export_bytes * 1.001
    result = searched(source, *words, f"recipe.goal.max_gb={budget / 1e9}")
    (file,) = set(cache.cache_folder().glob("sensitivity/*[!k]")) - before
    return sum(costs[scheme] for costs in json.loads(read_checked(file)).values()) / result.fidelity.kl


@pytest.mark.parametrize(
    ("model_type", "scheme"), [("mistral", "uint4_wo_32"), ("mistral", "mxfp4"), ("qwen3", "int8")]
)
def test_the_estimate_is_near_the_measured_divergence(model_type, scheme, searched, model):
    assert 0.5 < estimate_over_measured(searched, model(model_type), scheme) < 2


@pytest.mark.parametrize("scheme", ["ptpc_int8", "int8", "mxfp4"])
def test_the_estimate_holds_where_an_outlier_rounds_the_rest_to_zero(scheme, searched, model, tmp_path):
    def plant_outliers(tensors):
        """The inputs of the last layer are all positive and pull one way, beside huge ones that it ignores."""
        gate, up, down = (tensors[f"model.layers.1.mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
        tensors["model.embed_tokens.weight"].add_(0.5)
        gate.fill_(0.01)
        up.fill_(0.01)[::32] = 10
        down.copy_(down[:, 1:2].sign() / 1000)[:, ::32] = 0

    source = shutil.copytree(model("mistral"), tmp_path / "source")
    edit_tensors(source, plant_outliers)
    assert 0.5 < estimate_over_measured(searched, source, scheme) < 2
