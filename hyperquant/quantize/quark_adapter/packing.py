"""Packs 4-bit integers as Quark does, but all at once: Quark loops in Python over every column."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from quark.torch.utils.pack import Pack_4_bits

from hyperquant.schemes.dequantize import nibble_shifts

_quarks_pack = Pack_4_bits.pack


@contextmanager
def quick_packing() -> Iterator[None]:
    """Makes Quark pack 4-bit matrices with our function, to the same bytes, while the context lasts."""
    with patch.object(Pack_4_bits, "pack", _pack):
        yield


def _pack(packer: Any, values: torch.Tensor, reorder: bool = True) -> Any:
    if values.dim() != 2:
        return _quarks_pack(packer, values, reorder)
    # The plan has made sure that the width divides by eight.
    codes = packer.transpose(values).int().unflatten(1, (-1, 8)) & 15
    packing = "reorder" if reorder else "order"
    return (codes << nibble_shifts(packing, values.device)).sum(-1, dtype=torch.int32)
