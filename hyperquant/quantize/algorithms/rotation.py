"""QuaRot's residual rotation, folded into the weights so that nothing is left to do at serving time."""

from typing import Any

import torch
from quark.torch.algorithm.rotation.rotation_utils import get_rotation_matrix, rotate_with_size
from quark.torch.quantization.config.config import RotationConfig

from hyperquant.config import catalog
from hyperquant.planning.plan import Plan

Values = dict[str, torch.Tensor]


class Rotation:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        family = catalog.family_of(plan.source.setting("model_type"))
        assert family is not None
        self._family, self._anatomy, self._device = family, plan.anatomy, device
        width = plan.source.setting("hidden_size")
        try:
            self._matrix = get_rotation_matrix(width, device, random=False)
        except ValueError:
            # No Hadamard matrix has this width, so pieces of the largest power of two are rotated.
            self._matrix = get_rotation_matrix(width & -width, device, random=False)

    def quark_config(self) -> Any:
        nowhere: dict[str, list[Any]] = {"first_layer": [], "middle_layers": [], "last_layer": []}
        return RotationConfig(scaling_layers=nowhere, rotation_size=len(self._matrix))

    def of_block(self, index: int, values: Values) -> Values:
        rotated = dict(values)
        for layer in self._anatomy.layers_in(index):
            weight, bias = f"{layer.name}.weight", f"{layer.name}.bias"
            if layer.writes_residual:
                rotated[weight] = self._rotate(values[weight].T).T.contiguous()
                rotated |= {bias: self._rotate(values[bias])} if bias in values else {}
            else:
                norm = _named(values, self._family.mixer_norm if layer.in_mixer else self._family.mlp_norm)
                rotated[weight] = self._rotate(values[weight], values[norm])
                rotated[norm] = torch.ones_like(values[norm])
        return rotated

    def of_ends(self, values: Values) -> Values:
        embedding, head = self._anatomy.embedding, self._anatomy.head
        assert embedding is not None
        assert head is not None
        norm = _named(values, "model.norm")
        return values | {
            embedding: self._rotate(values[embedding]),
            f"{head.name}.weight": self._rotate(values[head.tensor], values[norm]),
            norm: torch.ones_like(values[norm]),
        }

    def _rotate(self, weight: torch.Tensor, norm: torch.Tensor | None = None) -> torch.Tensor:
        """A norm commutes with a rotation only once its gains have moved into the layers that read it."""
        gains = 1 if norm is None else norm.to(self._device, torch.float64)
        pieces = (
            piece.to(self._device, torch.float64) * gains
            for piece in weight.split(8192 if weight.dim() > 1 else len(weight))
        )
        return torch.cat([rotate_with_size(piece, rotation_matrix=self._matrix).to(weight) for piece in pieces])


def _named(values: Values, norm: str) -> str:
    return min((name for name in values if name.endswith(f"{norm}.weight")), key=len)
