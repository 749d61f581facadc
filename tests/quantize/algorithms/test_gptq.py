"""Our GPTQ and its clip search."""

from types import SimpleNamespace

import pytest
import torch
from helpers import tensors_in
from plans import FOUR_BIT

from hyperquant.config import catalog
from hyperquant.config.schema import Recipe
from hyperquant.quantize.algorithms import load_algorithm
from hyperquant.quantize.algorithms.clip import search_grid
from hyperquant.quantize.grids import observed_grids


def apply_gptq(linears, hessians, clip):
    """Rounds these layers in place, as if they were a block."""
    block = SimpleNamespace(linears=linears, moments=hessians, pools={}, search_grid=None, is_mine=lambda _: True)
    if clip:
        load_algorithm("clip")(None, torch.device("cpu")).apply(block)
    load_algorithm("gptq")(SimpleNamespace(recipe=Recipe()), torch.device("cpu")).apply(block)


def test_error_feedback_reaches_experts(quantized):
    name = "model.layers.1.block_sparse_moe.experts.2.down_proj.weight"
    plain, result = (quantized("granitemoe", *FOUR_BIT, f"recipe.algorithm={a}") for a in ("null", "gptq"))
    assert not torch.equal(tensors_in(plain.model_path)[name], tensors_in(result.model_path)[name])


@pytest.mark.parametrize("scheme", ["uint4_wo_32", "int4_wo_per_channel", "mxfp4", "fp8"])
def test_our_gptq_gives_quarks_weights(scheme):
    from quark.torch.algorithm.gptq.gptq import GPTQ
    from quark.torch.quantization.nn.modules.quantize_linear import QuantLinear

    from hyperquant.quantize.algorithms.gptq import DAMPING
    from hyperquant.quantize.quark_adapter.specs import layer_config

    def layer():
        torch.manual_seed(0)
        return QuantLinear.from_float(torch.nn.Linear(160, 48), layer_config(scheme)).requires_grad_(False)

    ours, theirs, original = layer(), layer(), layer().weight
    inputs = torch.randn(1, 400, 160) @ torch.randn(160, 160) * torch.rand(160)
    quarks = GPTQ(theirs)
    quarks.add_batch_quantized(inputs, None, "")
    quarks.quantize(128, DAMPING, theirs.weight_quantizer.group_size, True, True, False, {})
    apply_gptq({ours: catalog.schemes()[scheme]}, {ours: inputs[0].T @ inputs[0]}, clip=False)

    def error(solved):
        return float((inputs @ (solved.weight - original).T).norm())

    assert error(ours) == pytest.approx(error(theirs), rel=0.02)
    # Quark rounds MXFP4's scales in another way for GPTQ than for every other use.
    assert scheme == "mxfp4" or torch.isclose(ours.weight, theirs.weight, atol=1e-6).float().mean() > 0.97


def quarks_layer(scheme, seed=0):
    from quark.torch.quantization.nn.modules.quantize_linear import QuantLinear

    from hyperquant.quantize.quark_adapter.specs import layer_config

    torch.manual_seed(seed)
    linear = torch.nn.Linear(128, 48)
    torch.nn.init.normal_(linear.weight)
    return QuantLinear.from_float(linear, layer_config(scheme)).requires_grad_(False)


@pytest.mark.parametrize("scheme", ["uint4_wo_32", "int4_wo_64", "uint4_wo_per_channel", "mxfp4", "mxfp6_e2m3"])
def test_clip_lowers_the_error_and_leaves_weights_on_the_grid_that_is_exported(scheme):

    original = quarks_layer(scheme).weight
    inputs = torch.randn(400, 128) * torch.rand(128) ** 3
    errors = {}
    for clip in (False, True):
        layer = quarks_layer(scheme)
        apply_gptq({layer: catalog.schemes()[scheme]}, {layer: inputs.T @ inputs}, clip)
        errors[clip] = (inputs @ (layer.weight - original).T).norm()
        layer.weight_quantizer.disable_observer()
        torch.testing.assert_close(layer.get_quant_weight(layer.weight), layer.weight)
    assert errors[True] < errors[False]


def test_clip_narrows_the_grid_only_where_the_largest_weight_matters_little():
    steps = {}
    for importance_of_the_largest in (0, 1e6):
        layer = quarks_layer("int4_wo_128")
        layer.weight[:, 0] = 20
        scheme = catalog.schemes()["int4_wo_128"]
        [widest] = observed_grids([layer], scheme)
        importance = torch.ones(128)
        importance[0] = importance_of_the_largest
        steps[importance_of_the_largest] = search_grid(layer.weight, scheme, widest, importance).step
    assert (steps[0] < steps[1e6]).all()


def test_layers_solved_side_by_side_get_the_weights_that_they_get_alone():

    scheme = catalog.schemes()["uint4_wo_32"]
    together, alone = ([quarks_layer("uint4_wo_32", seed) for seed in range(3)] for _ in range(2))
    hessians = [(x := torch.randn(300, 128) * torch.rand(128)).T @ x for _ in together]
    apply_gptq(dict.fromkeys(together, scheme), dict(zip(together, hessians, strict=True)), clip=True)
    for layer, hessian, twin in zip(alone, hessians, together, strict=True):
        apply_gptq({layer: scheme}, {layer: hessian}, clip=True)
        assert torch.isclose(layer.weight, twin.weight).float().mean() > 0.99
