"""Rotates the residual stream by a Hadamard matrix, which spreads outliers over all channels.

The rotation is folded into the weights, so nothing is left to do at serving time.
"""

from typing import Any

import torch

from hyperquant.model.layer import Layer
from hyperquant.planning.plan import Plan
from hyperquant.quantize.algorithms.base import Algorithm
from hyperquant.quantize.quark_adapter import specs, transforms
from hyperquant.runtime.reader import Values

_ROWS_AT_ONCE = 8192


class Rotation(Algorithm):
    """Layers that write to the stream rotate their output, and layers that read it rotate their input back."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        super().__init__(plan, device)
        self._matrix = transforms.hadamard_matrix(plan.source.setting("hidden_size"), device)
        assert plan.anatomy.family is not None
        self._family = plan.anatomy.family

    def transform_outside(self, values: Values) -> Values:
        anatomy = self.plan.anatomy
        assert anatomy.embedding is not None
        assert anatomy.head is not None
        norm = _gains_of(self._family.final_norm, values)
        rotated = dict(values)
        rotated[anatomy.embedding] = self._rotate(values[anatomy.embedding])
        rotated |= self._rotated_reader(anatomy.head.weight_name, values[anatomy.head.tensor], norm, values)
        for projector in anatomy.projectors:
            rotated |= self._rotated_writer(projector, values)
        return rotated

    def transform_block(self, index: int, values: Values) -> Values:
        rotated = dict(values)
        for layer in self.plan.anatomy.layers_in(index):
            if layer.writes_residual:
                rotated |= self._rotated_writer(layer, values)
            elif layer.function.reads_residual:
                norm = _gains_of(str(layer.function.norm), values)
                rotated |= self._rotated_reader(layer.weight_name, values[layer.weight_name], norm, values)
        return rotated

    def quark_config(self) -> Any:
        return specs.rotation(len(self._matrix))

    def _rotated_writer(self, layer: Layer, values: Values) -> Values:
        rotated = {layer.weight_name: self._rotate(values[layer.weight_name].T).T.contiguous()}
        if layer.bias_name in values:
            rotated[layer.bias_name] = self._rotate(values[layer.bias_name])
        return rotated

    def _rotated_reader(self, name: str, weight: torch.Tensor, norm: str, values: Values) -> Values:
        """A norm commutes with a rotation only once its gains have moved into the layers that read it."""
        offset = self._family.norm_offset
        gains = values[norm].double() + offset
        return {name: self._rotate(weight, gains), norm: torch.full_like(values[norm], 1 - offset)}

    def _rotate(self, rows: torch.Tensor, gains: torch.Tensor | None = None) -> torch.Tensor:
        """Multiplies each row by the gains, and then by the matrix, in FP64."""
        pieces = rows.split(_ROWS_AT_ONCE) if rows.dim() > 1 else (rows,)
        rotated = []
        for piece in pieces:
            exact = piece.to(self.device, torch.float64)
            if gains is not None:
                exact = exact * gains.to(exact)
            rotated.append(transforms.rotate(exact, self._matrix).to(rows))
        return torch.cat(rotated)


def _gains_of(norm: str, values: Values) -> str:
    """The name of the norm's tensor."""
    return min((name for name in values if name.endswith(f"{norm}.weight")), key=len)


ALGORITHM = Rotation
