"""Computes a tensor of a merged model from its base and its adapter. model/adapter/ says from which tensors.

Each step has the types and the order of peft's merge_and_unload, so that the result has the same bytes. There the
factors are in FP32, however they were stored.
"""

import hashlib
from collections.abc import Mapping
from functools import partial

import torch
from safetensors.torch import load, save

from hyperquant.core import cache
from hyperquant.model.change import Change, ExpertShare, Update

# An update to an embedding would take several GB in FP32.
_VALUES_AT_ONCE = 1 << 24


def merge(start: torch.Tensor, change: Change, adapter: Mapping[str, torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """A new tensor: `start`, with the change made that the `adapter`'s tensors hold."""
    value = start.to(dtype, copy=True)
    for update in change.updates:
        if update.taken_from_base:
            _take_initial_part(value, update, rank=len(adapter[update.a]))
    for update in change.updates:
        if update.experts:
            _add_to_experts(value, adapter[update.a], adapter[update.b], update.scale, update.experts)
            continue
        a, b = adapter[update.a].float(), adapter[update.b].float()
        if update.magnitude:
            _add_with_magnitude(value, a, b, adapter[update.magnitude].float(), update)
        else:
            _add(value, a, b, update)
    for stored, tokens in change.rows:
        value[list(tokens)] = adapter[stored].to(dtype)
    if change.added:
        stored, scale = change.added
        value += adapter[stored].float() * scale
    return value


def _add(weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor, update: Update) -> None:
    pieces = 1 + weight.numel() // _VALUES_AT_ONCE
    if update.is_embedding:
        for rows, part_of_a in zip(weight.tensor_split(pieces), a.tensor_split(pieces, 1), strict=True):
            rows += (b @ part_of_a).mul_(update.scale).T.to(weight.dtype)
        return
    for rows, part_of_b in zip(weight.tensor_split(pieces), b.tensor_split(pieces), strict=True):
        delta = (part_of_b @ a).mul_(update.scale)
        if update.rounds_first:
            delta = delta.to(weight.dtype)
        rows += delta


def _add_with_magnitude(
    weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor, magnitude: torch.Tensor, update: Update
) -> None:
    """DoRA (Liu et al., 2024): each output's weights keep the direction of the sum, and get a trained length."""
    if update.is_embedding:
        weight = weight.T
    total = weight + (b @ a).mul_(update.scale)
    factor = magnitude / torch.linalg.norm(total, dim=1)
    weight.copy_(total.mul_(factor.unsqueeze(1)))


def _add_to_experts(weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor, scale: float, share: ExpertShare) -> None:
    """In `a` the experts' rows follow one another, and in `b` their columns alternate."""
    a = a.reshape(share.count, -1, a.shape[-1])
    b = b.reshape(len(b), -1, share.count)
    if share.number is None:
        matrices = dict(enumerate(weight))
    else:
        matrices = {share.number: weight}
    for number, matrix in matrices.items():
        delta = (b[:, :, number].float().contiguous() @ a[number].float()).mul_(scale).to(weight.dtype)
        if share.is_transposed:
            delta = delta.T
        matrix += delta[share.first_row :][: len(matrix)]


def _take_initial_part(weight: torch.Tensor, update: Update, rank: int) -> None:
    """PiSSA and OLoRA start from factors that they take out of the base, and the adapter was trained on the rest."""
    fingerprint = hashlib.sha256(weight.view(torch.uint8).numpy().data).hexdigest()
    key = [fingerprint, weight.shape, str(weight.dtype), update.taken_from_base, rank, update.scale, cache.versions()]
    # A job reads each weight several times, and a decomposition takes far longer than the rest.
    factors = load(cache.cached_bytes("initial-factors", key, partial(_initial_factors, weight.float(), update, rank)))
    weight.copy_(weight.float() - update.scale * factors["b"] @ factors["a"])


def _initial_factors(weight: torch.Tensor, update: Update, rank: int) -> bytes:
    if update.taken_from_base == "olora":
        q, r = torch.linalg.qr(weight)
        a, b = r[:rank], q[:, :rank]
    else:
        left, singular_values, right = torch.linalg.svd(weight, full_matrices=False)
        roots = (singular_values[:rank] / update.scale).sqrt()
        a, b = roots.unsqueeze(1) * right[:rank], left[:, :rank] * roots
    return save({"a": a.contiguous(), "b": b.contiguous()})
