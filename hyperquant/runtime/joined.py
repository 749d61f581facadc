"""Parts again what transformers joins as it loads a checkpoint, so that each stored tensor has a parameter."""

from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize


def part_again(model: Any, parameter: str, count: int) -> list[str]:
    """Cuts a parameter of a model that has no weights yet into `count` equal runs of rows, and returns their names."""
    path, _, attribute = parameter.rpartition(".")
    module = model.get_submodule(path)
    if type(module) is nn.Linear and module.bias is None:
        # Each part may be quantized, and so needs a layer of its own.
        shape = (module.in_features, module.out_features // count)
        parts = [nn.Linear(*shape, bias=False, device="meta", dtype=module.weight.dtype) for _ in range(count)]
        model.set_submodule(path, SideBySide(parts))
        return [f"{path}.{number}.weight" for number in range(count)]

    parametrize.register_parametrization(module, attribute, _Joined(count), unsafe=True)
    return [f"{path}.parametrizations.{attribute}.original{number}" for number in range(count)]


class SideBySide(nn.ModuleList):
    """Linear layers that read one input, and whose outputs are joined."""

    def forward(self, inputs: torch.Tensor, **_kwargs: Any) -> torch.Tensor:
        return torch.cat([linear(inputs) for linear in self], -1)


class _Joined(nn.Module):
    """Computes a parameter from its parts."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count

    def forward(self, *parts: torch.Tensor) -> torch.Tensor:
        return torch.cat(parts)

    def right_inverse(self, whole: torch.Tensor) -> list[torch.Tensor]:
        return list(whole.chunk(self._count))
