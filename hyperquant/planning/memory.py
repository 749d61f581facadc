"""Estimates the peak memory of a job. benchmarks/memory.py compares the figures for a CPU with real peaks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hyperquant.config import catalog
from hyperquant.model.checkpoint import Checkpoint, bits_of
from hyperquant.model.layer import Layer
from hyperquant.model.pieces import piece_limit, pieces_of
from hyperquant.model.storage import is_rounded_in_one_step
from hyperquant.planning.evaluation import (
    POSITIONS_AT_ONCE,
    is_cheap_to_trace,
    prompt_bytes,
    scan_bytes,
    tokens_to_trace,
)
from hyperquant.planning.plan import Plan

LIBRARIES_BYTES = 650_000_000
GPU_RUNTIME_BYTES = 1_500_000_000

_GAPS_IN_THE_HEAP = 0.75
"""The share of a temporary tensor that stays unused after a lasting one has been made from it."""
_EXPANDED_AT_ONCE_BYTES = 1 << 20
_SIDE_BY_SIDE_BYTES = 500_000_000
"""Small matrices are solved side by side, up to about this."""
MOST_BYTES_FOR_A_GROUP = 8_000_000_000
"""A block's experts are taken in groups whose statistics stay within this, and within the memory that is free."""


class Peaks(NamedTuple):
    """The most that a job holds at once while it goes a block at a time, beside the libraries."""

    memory_bytes: int
    gpu_bytes: int | None


def streaming_peaks(plan: Plan, on_gpu: bool) -> Peaks:
    """The peaks over the one pass, and over tracing the loss after it."""
    source, anatomy, evaluation = plan.source, plan.anatomy, plan.recipe.evaluation
    layers = [layer for layer in plan.condensed.anatomy.layers if layer.block is not None]
    largest = max(range(len(anatomy.blocks)), key=lambda block: _bytes_of(source, anatomy.blocks[block]))
    names: Iterable[str] = anatomy.blocks[largest]
    assert anatomy.head is not None
    limit = piece_limit(source)
    embedding_and_head = {str(anatomy.embedding), anatomy.head.tensor}
    tables = _bytes_of(source, embedding_and_head)
    # The embedding and the head are pieces of their own, and the writer holds what is not on the disk yet.
    passing = max(_bytes_of(source, [str(anatomy.embedding)]), min(limit, _bytes_of(source, anatomy.outside)))

    measures = bool(evaluation.text or evaluation.perplexity)
    held = 0
    share = 1.0
    if measures or plan.needs_calibration or plan.algorithms:
        # A vision tower is held with the embedding, and a draft head is not.
        held = min(_bytes_of(source, anatomy.outside), tables + limit)
    else:
        pieces = pieces_of(source, anatomy, largest, plan.selection.stored)
        piece = max(pieces, key=lambda piece: piece.bytes_in(source))
        names, share = piece.names, piece.bytes_in(source) / _bytes_of(source, piece.names)
    block = int(share * _bytes_of(source, names))
    # A quantized source's codes are read too. Each weight is expanded in small pieces, and leaves a gap of one at most.
    expanded = [name for name in names if name in source.encoded_weights]
    codes = int(share * sum(source.stored_tensors[source.encoded_weights[name].codes].bytes for name in expanded))
    gaps = int(_GAPS_IN_THE_HEAP * sum(min(source.tensors[name].bytes, _EXPANDED_AT_ONCE_BYTES) for name in expanded))
    packed = _packed_bytes(plan, block)
    waiting = min(limit, 2 * packed if held else plan.export_bytes)

    working = packed + _rounding_bytes(plan, layers, on_gpu) + _calibration_bytes(plan, layers, on_gpu)
    if plan.algorithms or plan.choices:
        working += block
    if measures:
        working = max(working, packed + _fidelity_bytes(plan))
    on_device = max(passing, held + block + max(codes, working) + gaps)
    if evaluation.text and (plan.request.is_made or is_cheap_to_trace(plan)):
        traced = tokens_to_trace(plan, evaluation.samples * evaluation.seq_len, on_gpu)
        on_device = max(on_device, 2 * tables + block + packed + _backward_bytes(plan, layers, traced))

    # The state for resuming is copied, and then saved.
    saving = 2 * state_bytes(plan)
    if on_gpu:
        # Two blocks or pieces wait in pinned memory, which is not given back, and one of them is still mapped.
        pinned = int(2 * share * _pinned_bytes(source, names))
        pinned += _pinned_bytes(source, embedding_and_head)
        return Peaks(pinned + (codes or block) + waiting + packed + saving, on_device)
    return Peaks(on_device + waiting + saving, None)


def state_bytes(plan: Plan) -> int:
    """The calibration's activations between two blocks, which are nearly all of a stopped job's state."""
    if not plan.needs_calibration:
        return 0
    streams = 1 + any(algorithm.needs_source_activations for algorithm in plan.algorithms)
    return streams * plan.calibration_tokens * plan.source.size("hidden_size") * bits_of(plan.source.dtype) // 8


def task_bytes(plan: Plan) -> int:
    """The least that scoring tasks holds: the whole source, and later the export, with a batch of one prompt."""
    # The export is decoded, so it takes as much as the source.
    return plan.source.tensor_bytes + prompt_bytes(plan)


def _bytes_of(source: Checkpoint, names: Iterable[str]) -> int:
    return sum(source.tensors[name].bytes for name in names)


def _pinned_bytes(source: Checkpoint, names: Iterable[str]) -> int:
    """torch rounds each tensor's pinned memory up to a power of two."""
    return sum(1 << (tensor.bytes - 1).bit_length() for tensor in source.stored_for(names).values())


def _packed_bytes(plan: Plan, block_bytes: int) -> int:
    """A block's share of the export. A search may try any scheme, of up to a byte a weight."""
    source = plan.source
    outside = _bytes_of(source, plan.anatomy.outside)
    share = (plan.export_bytes - outside) / (source.tensor_bytes - outside)
    if plan.choices:
        share = max(share, 0.5)
    return int(block_bytes * max(share, 0))


def _rounding_bytes(plan: Plan, layers: list[Layer], on_gpu: bool) -> int:
    """FP8 and MXFP4 are rounded and checked in chunks, which on a CPU are tiny. Other schemes take whole layers."""
    schemes = [catalog.schemes().get(name) for name in set(plan.condensed.selection.schemes.values())]
    in_chunks = all(scheme and is_rounded_in_one_step(scheme) for scheme in schemes) and plan.source.dtype == "BF16"
    if in_chunks and not (plan.algorithms or plan.choices or on_gpu):
        return 0
    return 12 * max(layer.elements for layer in layers)


def _fidelity_bytes(plan: Plan) -> int:
    """The activations between blocks, and the logits that both models give at once."""
    evaluation = plan.recipe.evaluation
    between_blocks = 6 * evaluation.samples * plan.source.size("hidden_size")
    logits = 8 * min(evaluation.seq_len, POSITIONS_AT_ONCE) * plan.source.size("vocab_size")
    return evaluation.seq_len * (between_blocks + scan_bytes(plan)) + logits


def _calibration_bytes(plan: Plan, layers: list[Layer], on_gpu: bool) -> int:
    """The activations between blocks and in a batch, and what the algorithms learn from them."""
    if not plan.needs_calibration:
        return 0
    calibration = plan.recipe.calibration
    widest = max(max(layer.rows, layer.columns) for layer in layers)
    between_blocks = 2 * plan.calibration_tokens * (plan.source.size("hidden_size") or widest)
    tokens_in_a_batch = min(calibration.batch_size, calibration.all_samples) * calibration.seq_len
    total = between_blocks + tokens_in_a_batch * (2 * 4 * widest + scan_bytes(plan))
    if plan.source.setting("kv_lora_rank") and not on_gpu:
        # On a CPU, torch has no fused kernel for latent attention, and holds a batch's scores whole, in FP32.
        total += 2 * 4 * plan.source.size("num_attention_heads") * tokens_in_a_batch * calibration.seq_len
    total += _statistics_held(plan, layers)
    if plan.needs_hessians:
        total += max(_SIDE_BY_SIDE_BYTES, *(16 * layer.elements + 12 * layer.columns**2 for layer in layers))
    if plan.needs_gradients:
        in_the_solver = max(48 * layer.elements + 24 * layer.columns**2 for layer in layers)
        total += max(_backward_bytes(plan, layers, tokens_in_a_batch), in_the_solver)
    return total


def _statistics_held(plan: Plan, layers: list[Layer]) -> int:
    """The Hessians or Fisher factors of a block's dense layers and of one group of its experts, at their largest."""
    modules = defaultdict(list)
    for layer in layers:
        modules[layer.parent].append(layer)
    dense = Counter[int | None]()
    all_experts = Counter[int | None]()
    one_expert = Counter[int | None]()
    for module in modules.values():
        first = module[0]
        size = statistics_bytes(plan, module)
        if first.expert:
            all_experts[first.block] += first.copies * size
            one_expert[first.block] = max(one_expert[first.block], size)
        else:
            dense[first.block] += size
    most = 0
    for block in dense.keys() | all_experts.keys():
        group = max(min(all_experts[block], MOST_BYTES_FOR_A_GROUP), one_expert[block])
        most = max(most, dense[block] + group)
    if plan.pools_experts:
        # The block's own, and the copies that balancing or an expert makes of it.
        most += 5 * 4 * max((layer.columns**2 for layer in layers if layer.expert and layer.function.norm), default=0)
    return most


def _backward_bytes(plan: Plan, layers: list[Layer], tokens: int) -> int:
    """For a batch of so many tokens, a block's activations and their gradients, or the logits and theirs."""
    widths = Counter[int | None]()
    for layer in plan.used_by_a_token(layers):
        widths[layer.block] += layer.rows + layer.columns
    in_a_batch = tokens * (12 * max(widths.values()) + 2 * scan_bytes(plan))
    logits = 10 * min(tokens, 1024) * plan.source.size("vocab_size")
    return max(in_a_batch, logits)


def most_rows_in_a_band(is_expert: bool) -> int:
    """A Fisher matrix's output factor is kept only for bands of up to so many rows along its diagonal.

    An expert's input factor is trusted less than a dense layer's, so more of its error is left to the rows.
    """
    return 1024 if is_expert else 640


def statistics_bytes(plan: Plan, layers: Sequence[Layer]) -> int:
    """What the plan's algorithms hold for these layers of one block, in FP32."""
    if not (plan.needs_hessians or plan.needs_gradients):
        return 0
    gated = {layer.parent for layer in layers if layer.projection == "gate"}
    values = 0
    for layer in layers:
        if layer.projection not in ("k", "v") and (layer.projection != "up" or layer.parent not in gated):
            values += layer.columns**2  # The others share that of q or of gate.
        if plan.needs_gradients:
            values += layer.rows * min(layer.rows, most_rows_in_a_band(layer.role == "experts"))
    return 4 * values
