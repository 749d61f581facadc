"""Estimates the peak memory of a job. benchmarks/memory.py compares the figures for a CPU with real peaks."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from hyperquant.config import catalog
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.layer import Layer
from hyperquant.planning.evaluation import prompt_bytes, scan_bytes, tokens_to_trace, whole_model_bytes
from hyperquant.planning.plan import Plan
from hyperquant.planning.statistics import MOST_BYTES_FOR_A_GROUP, statistics_bytes

LIBRARIES_BYTES = 650_000_000
GPU_RUNTIME_BYTES = 1_500_000_000

_GAPS_IN_THE_HEAP = 0.75
"""The share of a temporary tensor that stays unused after a lasting one has been made from it."""
_EXPANDED_AT_ONCE_BYTES = 1 << 20
_SIDE_BY_SIDE_BYTES = 500_000_000
"""Small matrices are solved side by side, up to about this."""


@dataclass(frozen=True)
class Peaks:
    """The most that a job holds at once while it goes a block at a time, beside the libraries."""

    memory_bytes: int
    gpu_bytes: int | None


def streaming_peaks(plan: Plan, on_gpu: bool) -> Peaks:
    """The peaks over quantizing, verifying, measuring fidelity and tracing the loss."""
    source = plan.source
    anatomy = plan.anatomy
    layers = [layer for layer in plan.condensed.anatomy.layers if layer.block is not None]
    names = max(anatomy.blocks, key=lambda block: _bytes_of(source, block))
    block = _bytes_of(source, names)
    codes = _code_bytes(source, names)
    packed = _packed_bytes(plan, block)
    ends = _end_bytes(source, anatomy)
    one_layer = 12 * max(layer.elements for layer in layers)

    working = packed + one_layer + _calibration_bytes(plan, layers)
    if _copies_the_block(plan):
        working += block
    # The source's ends stay loaded while the export's blocks are decoded.
    measuring = 0
    if plan.recipe.evaluation.text or plan.recipe.evaluation.perplexity:
        measuring = 2 * ends + block + packed + max(_fidelity_bytes(plan), _trace_bytes(plan, layers, on_gpu))
        if not on_gpu:
            # Decoding leaves gaps in the heap, and only the rows that are used of an embedding are read.
            measuring += int(_GAPS_IN_THE_HEAP * block) - ends // 2

    # All that lies outside the blocks is copied, and then compared with the source. It may be a whole block, for
    # multi-token prediction. What is expanded of it stays in memory while the blocks are quantized.
    outside = _bytes_of(source, anatomy.outside)
    comparing = 2 * outside - ends + _code_bytes(source, anatomy.outside)
    held = ends + _bytes_of(source, source.encoded_weights.keys() & set(anatomy.outside))
    held += _expansion_gaps(source, (*names, *anatomy.outside))
    if on_gpu:
        # The next block is read ahead, from its mapped file into memory.
        reading = held + 2 * block + (codes or block)
        return Peaks(max(reading, comparing), max(ends + block + working, measuring))
    return Peaks(max(held + block + max(codes, working), measuring, comparing), None)


def task_bytes(plan: Plan) -> int:
    """The least that scoring tasks holds: the whole source, and later the export, with a batch of one prompt."""
    return whole_model_bytes(plan) + prompt_bytes(plan)


def _bytes_of(source: Checkpoint, names: Iterable[str]) -> int:
    return sum(source.tensors[name].bytes for name in names)


def _code_bytes(source: Checkpoint, names: Iterable[str]) -> int:
    """What is read in order to expand these tensors of a quantized source."""
    total = 0
    for name in names:
        if name in source.encoded_weights:
            total += source.stored_tensors[source.encoded_weights[name].codes].bytes
    return total


def _expansion_gaps(source: Checkpoint, names: Iterable[str]) -> int:
    """A weight is expanded in small pieces, so it leaves a gap of one piece at most."""
    total = 0
    for name in names:
        if name in source.encoded_weights:
            total += min(source.tensors[name].bytes, _EXPANDED_AT_ONCE_BYTES)
    return int(_GAPS_IN_THE_HEAP * total)


def _end_bytes(source: Checkpoint, anatomy: Anatomy) -> int:
    """The embedding and the head."""
    assert anatomy.embedding is not None
    assert anatomy.head is not None
    return _bytes_of(source, {anatomy.embedding, anatomy.head.tensor})


def _packed_bytes(plan: Plan, block_bytes: int) -> int:
    """A block's share of the export. A search may try any scheme, of up to a byte a weight."""
    source = plan.source
    outside = _bytes_of(source, plan.anatomy.outside)
    share = (plan.export_bytes - outside) / (source.tensor_bytes - outside)
    if plan.choices:
        share = max(share, 0.5)
    return int(block_bytes * max(share, 0))


def _copies_the_block(plan: Plan) -> bool:
    """Only plain FP8 is rounded straight from the source's weights."""
    if plan.algorithms or plan.choices:
        return True
    for name in set(plan.condensed.selection.schemes.values()):
        if name in catalog.schemes() and catalog.schemes()[name].weights != "fp8_e4m3":
            return True
    return False


def _fidelity_bytes(plan: Plan) -> int:
    """The activations between blocks, and one sample's logits from both models."""
    evaluation = plan.recipe.evaluation
    between_blocks = 4 * evaluation.samples * (plan.source.setting("hidden_size") or 0)
    logits: int = 8 * (plan.source.setting("vocab_size") or 0)
    total: int = evaluation.seq_len * (between_blocks + logits + scan_bytes(plan))
    return total


def _trace_bytes(plan: Plan, layers: list[Layer], on_gpu: bool) -> int:
    evaluation = plan.recipe.evaluation
    if not evaluation.text:
        return 0
    return _backward_bytes(plan, layers, tokens_to_trace(plan, evaluation.samples * evaluation.seq_len, on_gpu))


def _calibration_bytes(plan: Plan, layers: list[Layer]) -> int:
    """The activations between blocks and in a batch, and what the algorithms learn from them."""
    if not plan.needs_calibration:
        return 0
    calibration = plan.recipe.calibration
    widest = max(max(layer.rows, layer.columns) for layer in layers)
    between_blocks: int = calibration.samples * (plan.source.setting("hidden_size") or widest)
    in_a_batch = 4 * min(calibration.batch_size, calibration.samples) * widest
    total = 2 * calibration.seq_len * (between_blocks + in_a_batch)
    total += min(calibration.batch_size, calibration.samples) * calibration.seq_len * scan_bytes(plan)
    total += _statistics_held(plan, layers)
    if plan.needs_hessians:
        total += max(_SIDE_BY_SIDE_BYTES, *(16 * layer.elements + 24 * layer.columns**2 for layer in layers))
    if plan.needs_gradients:
        total += _gradient_bytes(plan, layers)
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
    return most


def _gradient_bytes(plan: Plan, layers: list[Layer]) -> int:
    """What a batch's backward pass holds, or the solver's copies."""
    calibration = plan.recipe.calibration
    tokens = min(calibration.batch_size, calibration.samples) * calibration.seq_len
    in_the_solver = max(48 * layer.elements + 24 * layer.columns**2 for layer in layers)
    return max(_backward_bytes(plan, layers, tokens), in_the_solver)


def _backward_bytes(plan: Plan, layers: list[Layer], tokens: int) -> int:
    """For a batch of so many tokens, a block's activations and their gradients, or the logits and theirs."""
    widths = Counter[int | None]()
    for layer in layers:
        if layer.expert is None:
            widths[layer.block] += layer.rows + layer.columns
        elif layer.expert.number == 0:
            widths[layer.block] += (plan.source.setting("num_experts_per_tok") or 1) * (layer.rows + layer.columns)
    in_a_batch = tokens * (12 * max(widths.values()) + 2 * scan_bytes(plan))
    logits: int = 10 * min(tokens, 1024) * (plan.source.setting("vocab_size") or 0)
    return max(in_a_batch, logits)
