"""Each layer's Fisher information, as the Kronecker product of an input factor and an output factor."""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from hyperquant.planning.memory import most_rows_in_a_band
from hyperquant.quantize.moments import add_outer_products
from hyperquant.quantize.two_sided_solver import STRIPS
from hyperquant.runtime.backward import run_with_gradients
from hyperquant.runtime.stream import Call

Matrix = tuple[Any, ...]
"""Linear layers that read one input and have one scheme. Their rows are stacked."""


@dataclass
class Factors:
    """Sums over the tokens that a matrix has seen."""

    inputs: torch.Tensor
    """[columns, columns]."""
    outputs: torch.Tensor
    """[bands, rows in a band, rows in a band]. The whole factor would outweigh its layer, and gains little more."""
    tokens: torch.Tensor

    def add(self, inputs: torch.Tensor, gradients: Iterable[torch.Tensor]) -> None:
        """Takes in a batch's inputs, and the gradient at the output of each of the matrix's layers.

        A token's true share is the product of its squared norms on the two sides. That lets a few tokens drown the
        rest, and equal shares waste effort on tokens that do not matter. So it gets the root of its true share.
        """
        inputs = inputs.flatten(0, -2).float()
        bands, band_rows, _ = self.outputs.shape
        padded = inputs.new_zeros(len(inputs), bands * band_rows)
        start = 0
        for gradient in gradients:
            padded[:, start : start + gradient.shape[-1]] = gradient.flatten(0, -2)
            start += gradient.shape[-1]

        input_norms = torch.linalg.vector_norm(inputs, dim=1, keepdim=True).clamp_(min=1e-15)
        gradient_norms = torch.linalg.vector_norm(padded, dim=1, keepdim=True).clamp_(min=1e-15)
        ratio = (gradient_norms / input_norms).sqrt_()
        add_outer_products(self.inputs, inputs * ratio)
        for total, band in zip(self.outputs, padded.div_(ratio).split(band_rows, 1), strict=True):
            add_outer_products(total, band)
        self.tokens += len(inputs)


def observe_factors(
    linears: Mapping[Any, Hashable], block: Any, batches: Iterable[tuple[Call, torch.Tensor]], experts: Container[Any]
) -> dict[Matrix, Factors]:
    """Each matrix's factors, from one pass forward and back. One that saw no token is left out."""
    factors: dict[Matrix, Factors] = {}
    for matrix, inputs, gradients in pass_both_ways(linears, block, batches):
        if matrix not in factors:
            factors[matrix] = _no_tokens_yet(matrix, most_rows_in_a_band(matrix[0] in experts))
        factors[matrix].add(inputs, gradients)
    return factors


def pass_both_ways(
    linears: Mapping[Any, Hashable], block: Any, batches: Iterable[tuple[Call, torch.Tensor]]
) -> Iterator[tuple[Matrix, torch.Tensor, list[torch.Tensor]]]:
    """Runs each batch's call through the block, and its gradient back.

    Yields each matrix that the batch reached, with its input and the gradient at each of its layers' outputs. Layers
    are one matrix only if they have the same value in `linears`, such as their scheme.
    """
    passed: list[tuple[Any, torch.Tensor, torch.Tensor]] = []

    def note_layer(linear: Any, args: tuple[torch.Tensor], output: torch.Tensor) -> None:
        passed.append((linear, args[0], output))

    with ExitStack() as hooks:
        for linear in linears:
            hooks.enter_context(linear.register_forward_hook(note_layer))
        for call, after in batches:
            _, block_output = run_with_gradients(block, call)
            gradients = _gradients_at([output for _, _, output in passed], block_output, after)

            readers: dict[tuple[int, Hashable], dict[Any, torch.Tensor]] = defaultdict(dict)
            inputs = {}
            for (linear, layer_input, _), gradient in zip(passed, gradients, strict=True):
                readers[id(layer_input), linears[linear]][linear] = gradient
                inputs[id(layer_input)] = layer_input.detach()
            passed.clear()
            for (input_id, _), gradient_by_linear in readers.items():
                yield tuple(gradient_by_linear), inputs[input_id], list(gradient_by_linear.values())


def _gradients_at(outputs: list[torch.Tensor], block_output: torch.Tensor, after: torch.Tensor) -> list[torch.Tensor]:
    """Zero for a layer that only steers a choice, as an indexer does. All its tokens and rows then count alike."""
    reached = [output for output in outputs if output.requires_grad]
    found = {}
    if reached:
        gradients = torch.autograd.grad(block_output, reached, after, materialize_grads=True)
        found = dict(zip(map(id, reached), gradients, strict=True))
    return [found[id(output)] if output.requires_grad else torch.zeros_like(output) for output in outputs]


def _no_tokens_yet(matrix: Matrix, most_rows: int) -> Factors:
    rows = sum(linear.out_features for linear in matrix)
    columns = matrix[0].in_features
    bands = -(-rows // most_rows)
    band_rows = -(-rows // (bands * STRIPS)) * STRIPS
    zeros = partial(torch.zeros, device=matrix[0].weight.device)
    return Factors(zeros(columns, columns), zeros(bands, band_rows, band_rows), zeros(1))
