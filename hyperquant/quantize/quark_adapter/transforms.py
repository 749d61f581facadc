"""Quark's functions that change weights and leave the model's output as it is."""

from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch
from quark.torch.algorithm.awq.scale import scale_ln_fcs
from quark.torch.algorithm.rotation.rotation_utils import get_rotation_matrix, rotate_with_size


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
    with norm_offset(offset):
        scale_ln_fcs(norm, readers, factors)


def norm_offset(offset: float) -> AbstractContextManager[Any]:
    """Tells Quark what a norm adds to its weight. Its own list of such norms lacks Qwen3-Next's and Nemotron's."""
    return patch("quark.torch.algorithm.awq.scale.get_model_type_norm_constant", return_value=offset)
