"""Repacks the executor's codes and scales as compressed-tensors stores them.

No value is rounded again. Only NVFP4's second scales change, since this format stores their reciprocals.
"""

import torch

from hyperquant.config.catalog import Scheme
from hyperquant.formats.compressed_tensors.layout import stored_tensors
from hyperquant.model.expansion.compressed_groups import is_in_words
from hyperquant.model.storage import scale_suffix_in
from hyperquant.runtime.reader import Values
from hyperquant.schemes.dequantize import in_words, nibbles

_OFFSET = 8
"""What is added to a signed 4-bit integer, and to a zero point, to store it."""


def repack(scheme: Scheme, tensors: Values, rows: int, columns: int) -> Values:
    """Returns a layer's tensors as layout.py lists them, given them as the executor returns them."""
    codes = tensors["weight"]
    scales = tensors[str(scale_suffix_in(tensors))]
    stored = {}
    if scheme.has_integer_groups:
        scales = scales.T
    if is_in_words(scheme):
        stored["weight_packed"] = _words(scheme, codes)
        stored["weight_shape"] = torch.tensor([rows, columns])
    elif scheme.weights == "fp4":
        stored["weight_packed"] = codes
    else:
        stored["weight"] = codes
    stored["weight_scale"] = scales

    if scheme.weights == "uint4":
        # Each word holds the zero points of eight rows.
        zero_points = _unsigned(scheme, tensors["weight_zero_point"]).reshape(rows, -1)
        stored["weight_zero_point"] = in_words(zero_points.T, "order").T
    if scheme.two_stage:
        stored["weight_global_scale"] = _reciprocal(tensors["weight_scale_2"])
        stored["input_global_scale"] = _reciprocal(tensors["input_scale_2"])
    elif scheme.static:
        stored["input_scale"] = tensors["input_scale"]

    for suffix, header in stored_tensors(scheme, rows, columns, "F32").items():
        stored[suffix] = stored[suffix].reshape(header.shape)
    return stored


def _words(scheme: Scheme, codes: torch.Tensor) -> torch.Tensor:
    if scheme.weights != "int8":
        return in_words(_unsigned(scheme, codes), "order")
    by_rows = codes.T if scheme.has_integer_groups else codes
    # Turning the sign bit over adds 128.
    return (by_rows.contiguous().view(torch.uint8) ^ 128).view(torch.int32)


def _unsigned(scheme: Scheme, words: torch.Tensor) -> torch.Tensor:
    """The integers in Quark's words, from 0 to 15, with a row for each of the layer's outputs."""
    values = nibbles(words, "reorder")
    if scheme.weights == "int4":
        # In two's complement, this adds the offset.
        values ^= _OFFSET
    if scheme.per == "group":
        return values.T
    return values


def _reciprocal(scale: torch.Tensor) -> torch.Tensor:
    return (1 / scale.double()).float()
