"""Shares a measured KL divergence out among the groups of layers, from one pass forward and one back.

As in the search's estimate of sensitivity, an error counts by the gradient that meets it. Here the errors are those of
the export on disk, so they hold whatever the algorithms and the static scales have done.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from hyperquant.analysis import simulate
from hyperquant.analysis.groups import Group, head_of, parts_of, wider_schemes
from hyperquant.analysis.probes import BlockProbe, Sums
from hyperquant.config import catalog
from hyperquant.core.errors import first_line
from hyperquant.core.measurements import Loss, Losses
from hyperquant.formats.exporter import Exporter
from hyperquant.formats.shards import ShardExporter
from hyperquant.model.folder import read_folder
from hyperquant.planning.evaluation import tokens_to_trace
from hyperquant.planning.plan import Plan
from hyperquant.quantize.algorithms import load_algorithm
from hyperquant.runtime.backward import gradients_at_the_end, there_and_back
from hyperquant.runtime.cpu_products import fast_cpu_linear
from hyperquant.runtime.reader import read_block, read_tensors
from hyperquant.runtime.reload import Reloaded
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import Stream
from hyperquant.text.graded import graded_tokens
from hyperquant.text.tokens import Sample

_SHORTEST_START = 64
_ROUNDED_AT_ONCE = 2**20


def measure_losses(exporter: Exporter, export: Path, samples: list[Sample], kl: float) -> Losses:
    """Estimates how much of `kl`, which was measured on `samples`, each group of layers causes, or says why not."""
    plan = exporter.plan
    if not isinstance(exporter, ShardExporter):
        reason = f"{plan.recipe.format.title} runs in its own engine, which does not show what each layer computes."
        return Losses(unavailable=reason)
    obstacle = _obstacle(plan)
    if obstacle:
        return Losses(unavailable=obstacle)

    on_gpu = exporter.context.devices.first.type != "cpu"
    tokenizer = exporter.context.tokenizer
    batch = _starts_of(samples, tokens_to_trace(plan, sum(map(len, samples)), on_gpu), tokenizer)
    # The logits at each position predict the next token.
    counts = torch.tensor([[*flags[1:], flags[-1]] for flags in graded_tokens(batch, tokenizer)])
    progress = exporter.context.progress
    try:
        with progress.stage("Tracing the loss", 2 * len(plan.anatomy.blocks)) as step, fast_cpu_linear():
            tracer = _Tracer(exporter, export)
            tracer.run(batch, counts, step)
    except Exception as error:
        # Gradients ask more of the memory and of a model's code than serving does, and the export is sound without.
        logging.getLogger(__name__).warning("Tracing the loss failed.", exc_info=True)
        reason = f"Gradients could not be carried through this model: {first_line(error)}."
        progress.warn(f"The report cannot say where the loss comes from. {reason}")
        return Losses(unavailable=reason)
    return tracer.losses(int(counts.sum()), kl)


def _obstacle(plan: Plan) -> str | None:
    for block in range(len(plan.anatomy.blocks)):
        for part in parts_of(plan, block):
            group = part.first
            if group and group.role == "router":
                return "The routers are quantized, and a changed choice of experts cannot be traced by gradients."
            if group and not part.writers:
                return f"It is not known which layer of the {group.role} writes to the residual stream."
    return None


def _starts_of(samples: list[Sample], wanted: int, tokenizer: Any) -> list[Sample]:
    """One batch, of the starts of the first samples that are not short and have most to grade there."""
    median_length = sorted(map(len, samples))[len(samples) // 2]
    long_enough = [sample for sample in samples if len(sample) >= median_length]
    length = min(median_length, max(_SHORTEST_START, wanted // len(long_enough)))
    starts = [sample[:length] for sample in long_enough]
    shares = [sum(flags) / length for flags in graded_tokens(starts, tokenizer)]
    # Those of `general` differ in kind, so their order is kept among all that are mostly graded.
    best_first = sorted(range(len(starts)), key=lambda number: -min(shares[number], 0.5))
    return [starts[number] for number in best_first[: wanted // length]]


class _Tracer:
    """Holds one block at a time, of the source or of the export."""

    def __init__(self, exporter: ShardExporter, export: Path) -> None:
        self._plan = plan = exporter.plan
        device = exporter.context.devices.first
        self._run_folder = export.parent
        checkpoint = read_folder(export)
        decoder = exporter.decoder(checkpoint)
        self._export = Reloaded.of(checkpoint, decoder, plan, exporter.context)
        self._source = Skeleton.of(plan, device, decoder.attention)
        # The source is rotated as the export was, so that both have one residual stream.
        self._algorithms = [load_algorithm(name)(plan, device) for name in plan.recipe.algorithm]
        self._wider_schemes = wider_schemes(plan)
        self._sums: dict[Group, dict[str | None, float]] = {}
        """By group, and then by the wider scheme, where None is the export as it is."""
        self._standard_errors: dict[Group, float] = defaultdict(float)

    @torch.no_grad()
    def run(self, batch: list[Sample], counts: torch.Tensor, step: Callable[[], None]) -> None:
        outside = read_tensors(self._plan.source, self._plan.anatomy.outside)
        for algorithm in self._algorithms:
            outside = algorithm.transform_outside(outside)
        self._source.load_outside(outside)
        stream = Stream(self._source, [batch])
        way_back = there_and_back(stream, self._load_source, self._run_folder, step)
        counts = counts.to(self._source.device)
        self._compare_heads(stream, batch, counts)
        [gradient] = gradients_at_the_end(stream)
        gradient[~counts] = 0
        for index in way_back:
            gradient = self._compare_blocks(index, BlockProbe(self._plan, index, *stream.calls(index)), gradient)

    def losses(self, tokens: int, kl: float) -> Losses:
        """The groups' losses, scaled so that they add up to `kl`."""
        total = sum(sums[None] for sums in self._sums.values())
        # A NaN or an infinity anywhere makes this sum one too.
        all_figures = sum(self._standard_errors.values()) + sum(sum(sums.values()) for sums in self._sums.values())
        if not total > 0 or not math.isfinite(all_figures):
            return Losses(unavailable="The gradients were zero, or too large for the model's number format.")
        groups = []
        for group, sums in self._sums.items():
            kl_in = {name: kl * sums[name] / total for name in self._wider_schemes if name in sums}
            weights = sum(layer.elements for layer in group.layers)
            place: dict[str, Any] = {"block": group.block, "role": group.role, "layers": group.title}
            error = kl * self._standard_errors[group] / total
            groups.append(Loss(**place, weights=weights, kl=kl * sums[None] / total, standard_error=error, kl_in=kl_in))
        groups.sort(key=lambda loss: math.inf if loss.block is None else loss.block)
        return Losses(tokens=tokens, traced_kl=total / (2 * tokens), groups=tuple(groups))

    def _load_source(self, index: int) -> None:
        values = read_block(self._plan.source, self._plan.anatomy, index, self._source.device)
        for algorithm in self._algorithms:
            values = algorithm.transform_block(index, values)
        self._source.load_block(index, values)

    def _compare_blocks(self, index: int, probe: BlockProbe, after: torch.Tensor) -> torch.Tensor:
        before = probe.trace(self._source, after)
        self._source.drop_block(index)

        export = self._export.skeleton
        probe.watch_unrounded_cache(export)
        self._export.load(index, export.device)
        self._add(None, probe.errors(export, with_cache=True))
        export.drop_block(index)

        for scheme in self._wider_schemes:
            with self._source_rounded_to(scheme, index):
                self._add(scheme, probe.errors(self._source, with_cache=False))
        return before

    def _compare_heads(self, stream: Stream, batch: list[Sample], counts: torch.Tensor) -> None:
        head = head_of(self._plan)
        if head is None:
            return
        self._export.load(None, self._source.device)
        in_export = Stream(self._export.skeleton, [batch])
        in_export.outputs = stream.outputs
        expected, found = (next(model.logits())[counts].float().log_softmax(-1) for model in (stream, in_export))
        kl = torch.nn.functional.kl_div(found, expected, reduction="sum", log_target=True)
        self._sums[head] = {None: 2 * float(kl)}

    def _add(self, scheme: str | None, sums: Sums) -> None:
        for group, value in sums.items():
            squares, fourth_powers = value.tolist()
            self._sums.setdefault(group, {None: 0.0})[scheme] = squares
            if scheme is None:
                # The square of a normal variable has a variance of two thirds of its mean fourth power.
                self._standard_errors[group] = math.sqrt(2 / 3 * fourth_powers)

    @contextmanager
    def _source_rounded_to(self, scheme: str, index: int) -> Iterator[None]:
        """Loads the source's block with its quantized layers rounded plainly, by a scale for each row and token."""
        kind = catalog.schemes()[scheme].weights
        self._load_source(index)
        with ExitStack() as hooks:
            for layer in self._plan.anatomy.layers_in(index):
                if layer in self._plan.selection.schemes:
                    module = self._source.module(layer)
                    for rows in module.weight.split(max(1, _ROUNDED_AT_ONCE // layer.columns)):
                        rows.copy_(_rounded_rows(kind, rows))
                    if self._plan.inputs_as(scheme, layer.kind):
                        hook = module.register_forward_pre_hook(lambda _module, args: _rounded_rows(kind, args[0]))
                        hooks.enter_context(hook)
            yield
        self._source.drop_block(index)


def _rounded_rows(kind: str, values: torch.Tensor) -> torch.Tensor:
    rows = values.flatten(0, -2).float()
    return (rows + simulate.rounding_error(rows, kind, None, False)).to(values.dtype).view_as(values)
