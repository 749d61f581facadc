"""FP8 in blocks and in groups: the scales, the codes, and their decoding."""

import pytest
import torch
from helpers import dequantized
from torch.utils._python_dispatch import TorchDispatchMode

from hyperquant.analysis import simulate
from hyperquant.config import catalog
from hyperquant.model.storage import stored_tensors
from hyperquant.schemes.fp8_groups import _scales_for, encode, round_activations, weight_scales

BLOCK = catalog.schemes()["fp8_block"]
MX = catalog.schemes()["mxfp8"]


def uneven(rows, columns, dtype=torch.bfloat16):
    """A matrix in which no two blocks are of one size."""
    values = torch.randn(rows, columns, generator=torch.Generator().manual_seed(0))
    return (values * torch.logspace(-2, 0, rows)[:, None] * torch.logspace(0, 1, columns)).to(dtype)


def stored(scheme, weight):
    codes, scales = encode(scheme, weight, weight_scales(scheme, weight))
    return {"weight": codes, "weight_scale": scales}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(256, 384), (576, 128), (192, 192), (8, 128)])
def test_each_block_is_scaled_to_its_own_largest_weight(shape, dtype):
    weight = uneven(*shape, dtype)
    tensors = stored(BLOCK, weight)
    assert tensors["weight_scale"].shape == stored_tensors(BLOCK, *shape, "BF16")["weight_scale"].shape
    decoded = dequantized(BLOCK, tensors)
    for row in range(0, shape[0], 128):
        for column in range(0, shape[1], 128):
            place = slice(row, row + 128), slice(column, column + 128)
            block = weight[place].float()
            scale = block.abs().max() / 448
            assert tensors["weight_scale"][row // 128, column // 128] == scale
            assert torch.equal(decoded[place], (block / scale).to(torch.float8_e4m3fn).float() * scale)


@pytest.mark.parametrize(("largest", "exponent"), [(448, 0), (450, 1), (224, -1), (1.75, -8), (1.875, -7), (-900, 2)])
def test_an_mxfp8_scale_is_the_least_power_of_two_that_clips_nothing(largest, exponent):
    weight = torch.zeros(1, 64, dtype=torch.bfloat16)
    weight[0, 40] = largest
    assert stored(MX, weight)["weight_scale"][0, 1] == 127 + exponent


@pytest.mark.parametrize("scheme", [BLOCK, MX])
def test_zeros_stay_zeros_under_a_usable_scale(scheme):
    zeros = torch.zeros(128, 128, dtype=torch.float16)
    assert (weight_scales(scheme, zeros) > 0).all()
    assert torch.equal(dequantized(scheme, stored(scheme, zeros)), zeros.float())
    assert torch.equal(round_activations(scheme, zeros), zeros)


@pytest.mark.parametrize("name", ["fp8_block", "mxfp8"])
def test_an_outlier_costs_only_its_own_group_and_token(name):
    scheme = catalog.schemes()[name]
    tokens = uneven(6, 256).view(2, 3, 256)
    with_outlier = tokens.clone()
    with_outlier[1, 1, 0] = 1e8
    changed = round_activations(scheme, tokens) != round_activations(scheme, with_outlier)
    assert changed.nonzero().tolist() == [[1, 1, channel] for channel in range(scheme.group_size)]


@pytest.mark.parametrize("name", ["fp8_block", "mxfp8"])
def test_the_search_estimates_the_errors_that_an_export_has(name):
    scheme = catalog.schemes()[name]
    values = uneven(192, 256, torch.float32)
    error = dequantized(scheme, stored(scheme, values)) - values
    torch.testing.assert_close(simulate.squared_weight_error(values, name, {}), error.square())
    input_error = simulate.rounding_error(values, *simulate.activation_format(name))
    torch.testing.assert_close(input_error, round_activations(scheme, values) - values)


class _DividingAsAGpuDoes(TorchDispatchMode):
    """CUDA multiplies by the reciprocal of a plain number, or of a tensor with no axes on the CPU."""

    def __torch_dispatch__(self, function, _types, arguments=(), options=None):
        if function is torch.ops.aten.div.Tensor and torch.as_tensor(arguments[1]).dim() == 0:
            return arguments[0] * (1 / torch.as_tensor(arguments[1], dtype=torch.float32))
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize("name", ["fp8_block", "mxfp8"])
def test_the_scales_do_not_depend_on_how_a_device_divides(name):
    extremes = torch.rand(4096, generator=torch.Generator().manual_seed(0))
    with _DividingAsAGpuDoes():
        on_a_gpu, plainly = _scales_for(catalog.schemes()[name], extremes), extremes / 448
    assert not torch.equal(plainly, extremes / 448)
    assert torch.equal(on_a_gpu, _scales_for(catalog.schemes()[name], extremes))
