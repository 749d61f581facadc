"""Quark's functions that change weights and leave the model's output as it is."""

from typing import Any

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


def move_factors_from_norm(norm: Any, readers: list[Any], factors: torch.Tensor) -> None:
    """Divides the norm's output by the factors, and multiplies the readers' columns by them. It knows Gemma's norms."""
    scale_ln_fcs(norm, readers, factors)
