"""Quark's functions that change weights and leave the model's output as it is."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from quark.torch.algorithm.awq import scale
from quark.torch.algorithm.rotation.rotation_utils import get_rotation_matrix, rotate_with_size

from hyperquant.core.process import replaced
from hyperquant.model.scaling import FedRows


def hadamard_matrix(width: int, device: torch.device) -> Any:
    """An orthogonal Hadamard matrix of this width or, if there is none, of the largest power of two that divides it."""
    try:
        return get_rotation_matrix(width, device, random=False)
    except ValueError:
        return get_rotation_matrix(width & -width, device, random=False)


def rotate(rows: torch.Tensor, matrix: torch.Tensor) -> Any:
    """Multiplies each row by the matrix, piece by piece if the rows are wider."""
    return rotate_with_size(rows, rotation_matrix=matrix)


def move_factors_from_norm(norm: Any, offset: float, readers: list[Any], factors: torch.Tensor) -> None:
    """Divides the norm's gains, which are `offset` + its weight, and multiplies the readers' columns by the factors."""
    with norms_with(offset):
        scale.scale_ln_fcs(norm, readers, factors)


def move_factors_from_layer(feeder: Any, fed: FedRows, reader: Any, factors: torch.Tensor) -> torch.Tensor:
    """Moves one factor for each of the fed rows out of the feeder and into the reader. Returns the columns' factors."""
    row_factors = (factors.flatten() ** (1 / fed.power)).to(feeder.weight.dtype)
    feeder.weight[fed.rows] /= row_factors[:, None]
    if feeder.bias is not None:
        feeder.bias[fed.rows] /= row_factors
    column_factors = (row_factors**fed.power).view(fed.heads, 1, -1).expand(-1, fed.copies, -1).flatten()
    reader.weight *= column_factors
    return column_factors


def feeders_with(rows_of: Mapping[Any, FedRows]) -> AbstractContextManager[None]:
    """Tells Quark which rows of these linear layers the next layer reads. It takes them to be the last ones."""
    quarks_own = scale.scale_fc_fc

    @torch.no_grad()
    def move_factors(feeder: Any, reader: Any, factors: torch.Tensor, *heads: Any) -> None:
        if feeder not in rows_of:
            quarks_own(feeder, reader, factors, *heads)
            return
        fed = rows_of[feeder]
        shared = factors.view(fed.heads, fed.copies, -1).amax(1)
        move_factors_from_layer(feeder, fed, reader, shared.to(feeder.weight.device))

    return replaced(scale, scale_fc_fc=move_factors)


def norms_with(offset: float) -> AbstractContextManager[None]:
    """Tells Quark what a norm adds to its weight, and that any norm will do.

    Its own lists of norms lack those of Qwen3-Next, Nemotron and Command A.
    """
    return replaced(scale, get_model_type_norm_constant=lambda *_: offset, allowed_norms=("Norm",))
