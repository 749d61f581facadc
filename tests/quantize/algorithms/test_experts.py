"""What a block's experts do together: they balance their shared input, and pool their statistics."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import copy_with_outliers, edit_tensors, tensors_in
from plans import FOUR_BIT, search_plan_of
from tiny_families import save_family

import hyperquant
from hyperquant.analysis.sensitivity import measure_costs
from hyperquant.config import catalog
from hyperquant.config.schema import Recipe
from hyperquant.model import pieces
from hyperquant.quantize.algorithms import two_sided
from hyperquant.quantize.algorithms.balance import _unexplained_power
from hyperquant.quantize.algorithms.base import Block
from hyperquant.quantize.algorithms.gptq import Gptq
from hyperquant.quantize.fisher import Factors
from hyperquant.quantize.grids import rounding_to
from hyperquant.quantize.moments import with_tokens
from hyperquant.quantize.pooled import Pooled
from hyperquant.quantize.quark_adapter.specs import layer_config
from hyperquant.quantize.two_sided_solver import tile_rounding

ROUTER = "model.layers.1.mlp.gate.weight"
NORM = "model.layers.1.post_attention_layernorm.weight"
IN_MXFP4 = ("recipe.scheme=mxfp4", "recipe.include_layers=[experts]", "recipe.kv_cache=null")


@pytest.fixture(scope="module")
def with_outliers(model, tmp_path_factory):
    """A model whose norms before the experts make some channels 64 times as large, and whose layers take that back."""
    folder = tmp_path_factory.mktemp("outliers") / "source"
    readers = ("mlp.gate", "gate_proj", "up_proj")
    return copy_with_outliers(model("qwen3_moe"), folder, "post_attention_layernorm", readers, every=32)


@pytest.mark.parametrize("algorithm", ["balance", "gradient_balance"])
def test_balancing_takes_away_the_error_of_outliers_and_the_router_takes_the_inverse(
    algorithm, with_outliers, quantized
):
    plain, balanced = (quantized(with_outliers, *IN_MXFP4, f"recipe.algorithm={it}") for it in ("null", algorithm))
    assert balanced.fidelity.kl < 0.3 * plain.fidelity.kl
    assert 0.15 < balanced.losses.traced_kl / balanced.fidelity.kl < 2

    source, export = tensors_in(with_outliers), tensors_in(balanced.model_path)
    assert (export[NORM][5::32] < source[NORM][5::32] / 16).all()
    torch.testing.assert_close(export[ROUTER] * export[NORM], source[ROUTER] * source[NORM], rtol=0.03, atol=1e-5)


def test_with_error_feedback_weights_alone_are_balanced_against_what_is_new_in_each_channel(with_outliers, quantized):
    torch.manual_seed(0)
    tokens = torch.randn(4000, 16)
    tokens[:, 0] *= 10
    tokens[:, 1:3] += 30 * torch.randn(4000, 1)
    tokens[:, 3] = 0
    unexplained = _unexplained_power(tokens.T @ tokens) / len(tokens)
    assert unexplained.tolist() == pytest.approx([100, 2, 2, 0, *[1] * 12], rel=0.1, abs=0.05)

    words = (*FOUR_BIT, "recipe.include_layers=[experts]")
    plain, balanced = (quantized(with_outliers, *words, f"recipe.algorithm={it}") for it in ("gptq", "[balance,gptq]"))
    without_outliers = quantized("qwen3_moe", *words, "recipe.algorithm=[balance,gptq]")
    assert balanced.fidelity.kl < 1.4 * without_outliers.fidelity.kl < plain.fidelity.kl


@pytest.mark.parametrize(("included", "is_balanced"), [("experts", False), ("experts,shared_experts", True)])
def test_a_shared_expert_that_stays_as_it_is_keeps_its_norm_and_its_router(included, is_balanced, quantized, model):
    result = quantized("qwen2_moe", *FOUR_BIT, "recipe.algorithm=balance", f"recipe.include_layers=[{included}]")
    source, export = tensors_in(model("qwen2_moe")), tensors_in(result.model_path)
    for name in (NORM, ROUTER, "model.layers.1.mlp.shared_expert_gate.weight"):
        assert torch.equal(source[name], export[name]) != is_balanced


DAMAGES = {
    "zeroed": lambda tensors, _: tensors[ROUTER].zero_(),
    "with one row doubled": lambda tensors, _: tensors[ROUTER][0].mul_(2),
    "with one column larger": lambda tensors, _: tensors[ROUTER][:, 3].mul_(1.1),
    "without its factors": lambda tensors, source: tensors[ROUTER].copy_(source[ROUTER]),
    "whose norm has kept them": lambda tensors, source: tensors[NORM].copy_(source[NORM]),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_router_may_differ_from_the_sources_only_by_the_factors_of_its_norm(damage, with_outliers, quantized):
    export = shutil.copytree(quantized(with_outliers, *IN_MXFP4, "recipe.algorithm=balance").model_path, Path("export"))
    edit_tensors(export, lambda tensors: DAMAGES[damage](tensors, tensors_in(with_outliers)))
    assert ROUTER in [fault.where for fault in hyperquant.verify(export, source=with_outliers).faults]


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_a_balanced_router_is_verified_however_finely_its_block_is_cut(family, text, monkeypatch):
    """Qwen3-Next's norms store their gains less 1."""
    monkeypatch.setattr(pieces, "piece_limit", lambda _: 1)
    source = save_family(Path("source"), family)
    words = [*text, *FOUR_BIT, "recipe.algorithm=balance", "recipe.evaluation.text=null"]
    export = hyperquant.run("fp8", "mi355x", model=source, output_dir="run", overrides=words).model_path
    assert not torch.equal(tensors_in(export)[ROUTER], tensors_in(source)[ROUTER])
    assert hyperquant.verify(export, source=source).ok


def output_error(algorithm, own_tokens, block_tokens, new_tokens, is_expert=True):
    """Rounds one expert's layer, and returns its squared error on new tokens. `block_tokens` may be None."""
    from quark.torch.quantization.nn.modules.quantize_linear import QuantLinear

    scheme = catalog.schemes()["uint4_wo_32"]
    torch.manual_seed(1)
    layer = QuantLinear.from_float(torch.nn.Linear(128, 64), layer_config("uint4_wo_32")).requires_grad_(False)
    original = layer.weight.clone()
    pools = {} if block_tokens is None else {layer: Pooled(None, with_tokens(None, block_tokens, whole=True))}
    moment = with_tokens(None, own_tokens, whole=True)
    if algorithm == "gptq":
        block = SimpleNamespace(linears={layer: scheme}, moments={layer: moment}, pools=pools, search_grid=None)
        block.is_mine = lambda _: True
        Gptq(SimpleNamespace(recipe=Recipe()), torch.device("cpu")).apply(block)
    else:
        factors = {(layer,): Factors(moment, torch.eye(64)[None], torch.tensor([len(own_tokens)]))}
        block = SimpleNamespace(pools=pools, experts={layer} if is_expert else set())
        two_sided._round_side_by_side(factors, block, scheme, tile_rounding(rounding_to("uint4")), {})
    return float((new_tokens @ (layer.weight - original).T).square().sum())


@pytest.mark.parametrize("algorithm", ["gptq", "two_sided"])
def test_an_expert_with_few_tokens_learns_from_the_block_and_one_with_many_from_its_own(algorithm):
    torch.manual_seed(0)
    usual, unusual = torch.randn(2, 64, 128)
    block_tokens, like_the_blocks, of_its_own = (torch.randn(8000, 64) @ mix for mix in (usual, usual, unusual))

    def share_of_the_error(own, new):
        return output_error(algorithm, own, block_tokens, new) / output_error(algorithm, own, None, new)

    assert share_of_the_error(like_the_blocks[:32], like_the_blocks[-500:]) < 0.6
    assert share_of_the_error(of_its_own[:-500], of_its_own[-500:]) < 1.15


def test_an_expert_is_not_fitted_to_its_text_at_the_cost_of_other_kinds():
    torch.manual_seed(0)
    own = torch.randn(8000, 32) @ torch.randn(32, 128)
    other = torch.randn(500, 128)
    to_nearest = output_error("two_sided", torch.eye(128), None, other)
    assert output_error("two_sided", own, None, other) < 1.3 * to_nearest
    assert output_error("two_sided", own, None, other, is_expert=False) > 1.3 * to_nearest


def test_a_channel_that_the_text_leaves_silent_is_not_balanced_away(quantized, model):
    source = shutil.copytree(model("qwen3_moe"), Path("source").resolve())
    expert = "model.layers.0.mlp.experts.0"
    edit_tensors(source, lambda tensors: tensors[f"{expert}.gate_proj.weight"][7].zero_())
    words = ("recipe.scheme=ptpc_fp8", "recipe.algorithm=balance", "recipe.evaluation.text=null")
    export = tensors_in(quantized(source, *words).model_path)
    columns = export[f"{expert}.down_proj.weight"].float().norm(dim=0)
    assert 0.6 < columns[7] / columns.median() < 1


@pytest.mark.parametrize("algorithm", ["gptq", "two_sided"])
def test_a_job_pools_for_the_layers_that_read_the_blocks_norm(algorithm, model, text, quantized, monkeypatch):
    words = [*FOUR_BIT, f"recipe.algorithm={algorithm}", "recipe.evaluation.text=null"]
    pooled = tensors_in(quantized("qwen3_moe", *words).model_path)
    monkeypatch.setattr(Block, "pools", {})
    result = hyperquant.run("fp8", "mi355x", model=model("qwen3_moe"), output_dir="run", overrides=[*text, *words])
    alone = tensors_in(result.model_path)
    changed = [name for name in pooled if ".layers.0." in name and not torch.equal(pooled[name], alone[name])]
    assert {name.split(".")[-2] for name in changed} == {"gate_proj", "up_proj"}


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_a_router_in_fp32_keeps_its_precision(family, quantized):
    source = save_family(Path("source").resolve(), family)
    edit_tensors(source, lambda tensors: tensors.update({ROUTER: torch.randn(tensors[ROUTER].shape) / 50}))
    result = quantized(source, *FOUR_BIT, "recipe.algorithm=balance", "recipe.evaluation.text=null")
    before, after = tensors_in(source), tensors_in(result.model_path)
    offset = family == "qwen3_next"
    assert not torch.equal(after[NORM], before[NORM])
    products = [tensors[ROUTER] * (tensors[NORM].float() + offset) for tensors in (before, after)]
    torch.testing.assert_close(*products, rtol=1e-6, atol=0)


def test_a_search_prices_the_experts_as_they_will_be_balanced(with_outliers, tmp_path):
    def cost(algorithm):
        plan = search_plan_of(with_outliers, f"recipe.algorithm={algorithm}")
        wanted = {layer: ["mxfp4"] for layer in plan.anatomy.layers if layer.role == "experts"}
        costs = measure_costs(plan, wanted, [[list(range(260, 320))]], torch.device("cpu"), tmp_path, lambda: None)
        return sum(of_layer["mxfp4"] for of_layer in costs.values())

    assert cost("[balance,gptq]") < 0.3 * cost("gptq")
