"""What an algorithm is, and what it is given to work on."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch

from hyperquant.config import catalog
from hyperquant.config.catalog import Scheme
from hyperquant.model.layer import Layer
from hyperquant.model.scaling import ScalingGroup, scaling_groups
from hyperquant.planning.plan import Plan
from hyperquant.quantize.grids import Grid
from hyperquant.quantize.moments import observe_moments
from hyperquant.quantize.pooled import Pooled
from hyperquant.runtime.reader import Values
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import Call, Stream
from hyperquant.runtime.workers import ALONE, Workers


class Block:
    """A loaded block, with the calibration text waiting before it. The recipe's algorithms get it in turn.

    Where workers share the job, the stream holds this worker's samples, and `owners` says who rounds each layer.
    """

    def __init__(
        self,
        plan: Plan,
        skeleton: Skeleton,
        index: int,
        stream: Stream,
        layers: list[Layer],
        workers: Workers = ALONE,
        owners: Mapping[Layer, int] | None = None,
    ) -> None:
        self._plan = plan
        self.skeleton = skeleton
        self.index = index
        self.guards_sinks = plan.guards_sinks
        self.stream = stream
        self.layers = {layer: plan.selection.schemes[layer] for layer in layers}
        """The layers that an algorithm may change, each with the name of its scheme."""
        self._workers = workers
        self._owners = owners or dict.fromkeys(layers, workers.rank)
        self.source_inputs: list[torch.Tensor] = []
        """What the unquantized model feeds this block, if an algorithm `needs_source_activations`."""
        self.output_gradients: list[torch.Tensor] = []
        """The gradient at the unquantized block's output for each batch, if an algorithm `needs_gradients`."""
        self.pooled: Pooled | None = None
        """What its routed experts' inputs are chosen from, if an algorithm balances or pools them."""
        self.search_grid: Callable[[torch.Tensor, Scheme, Grid, torch.Tensor], Grid] | None = None
        """If an earlier algorithm has set it, a search for a better grid than the one that spans a layer's weights."""

    @property
    def module(self) -> Any:
        return self.skeleton.blocks[self.index]

    @property
    def config(self) -> Any:
        """transformers' config of the language model."""
        return self.skeleton.model.config.get_text_config()

    @property
    def norm_offset(self) -> float:
        """What the block's norms add to their weights. An algorithm that asks `needs_family`."""
        assert self._plan.anatomy.family is not None
        return self._plan.anatomy.family.norm_offset

    @cached_property
    def linears(self) -> dict[Any, Scheme]:
        """The modules of `layers`, each with its scheme. Their weights are not rounded yet."""
        return {self.skeleton.module(layer): catalog.schemes()[name] for layer, name in self.layers.items()}

    @cached_property
    def owners(self) -> dict[Any, int]:
        """For each of `linears`, the rank of the worker that rounds it."""
        return {self.skeleton.module(layer): self._owners[layer] for layer in self.layers}

    @cached_property
    def experts(self) -> set[Any]:
        """Those of `linears` that are a routed expert's. Their statistics are trusted less, as `pooled` explains."""
        return {self.skeleton.module(layer) for layer in self.layers if layer.role == "experts"}

    @cached_property
    def pools(self) -> dict[Any, Pooled]:
        """For each of `linears` that is a routed expert's and reads a share of the `pooled` tokens, those."""
        if self.pooled is None:
            return {}
        readers = [layer for layer in self.pooled.group.readers if layer.expert and layer in self.layers]
        return dict.fromkeys(map(self.skeleton.module, readers), self.pooled)

    def is_mine(self, linear: Any) -> bool:
        """Whether this worker is the one to round it. The others are given the result afterwards."""
        return self.owners[linear] == self._workers.rank

    @cached_property
    def moments(self) -> dict[Any, torch.Tensor]:
        """For each of `linears` that saw a token, its input's XᵀX if an algorithm `needs_hessians`, else the diagonal.

        They are observed once, so an algorithm that changes a layer's input must update them.
        """
        seen = observe_moments(self.linears, partial(self.stream.run_hooks, self.index), self._plan.needs_hessians)
        readers = defaultdict(list)
        for linear, moment in seen.items():
            readers[id(moment)].append(linear)
        moments = {}
        for linears, moment in self.add_up({tuple(each): seen[each[0]] for each in readers.values()}).items():
            moments.update(dict.fromkeys(linears, moment))
        return moments

    def calls_with_gradients(self, of_lone_tokens: bool = False) -> Iterator[tuple[Call, torch.Tensor]]:
        """Yields each batch's call of the block, and the gradient at its output.

        A plan that `guards_sinks` has samples that are one lone token. Either only those are taken, or all others.
        """
        for call, gradient in zip(self.stream.calls(self.index), self.output_gradients, strict=True):
            if of_lone_tokens == (self.guards_sinks and gradient.shape[1] == 1):
                yield call, gradient

    @cached_property
    def lone_inputs(self) -> dict[Any, torch.Tensor]:
        """What lone tokens feed each of the `experts` that they reach, as [tokens, columns]. It is observed once."""
        seen = defaultdict(list)
        with ExitStack() as hooks:
            for expert in self.experts:
                hooks.enter_context(expert.register_forward_pre_hook(lambda it, args: seen[it].append(args[0])))
            for (args, kwargs), _ in self.calls_with_gradients(of_lone_tokens=True):
                self.module(*args, **kwargs)
        return {expert: torch.cat(inputs).flatten(0, -2).float() for expert, inputs in seen.items()}

    def add_up(self, sums: Mapping[tuple[Any, ...], torch.Tensor]) -> dict[tuple[Any, ...], torch.Tensor]:
        """Turns sums over this worker's samples into sums over all. Each is that of some of `linears`."""
        linears = list(self.linears)
        number_of = {linear: number for number, linear in enumerate(linears)}
        by_numbers = {tuple(map(number_of.__getitem__, key)): value for key, value in sums.items()}
        totals = self._workers.add_up(by_numbers, self.skeleton.device)
        return {tuple(map(linears.__getitem__, numbers)): total for numbers, total in totals.items()}

    def gather_rows(self, rows: Mapping[Any, list[torch.Tensor]]) -> dict[Any, torch.Tensor]:
        """Turns rows from this worker's samples, for some of `linears`, into one tensor of every worker's rows."""
        mine = [[part.cpu() for part in rows.get(linear, ())] for linear in self.linears]
        joined = {}
        for linear, *by_worker in zip(self.linears, *self._workers.from_all(mine), strict=True):
            if parts := list(chain.from_iterable(by_worker)):
                joined[linear] = torch.cat(parts).to(self.skeleton.device)
        return joined

    @property
    def has_moments(self) -> bool:
        """Whether an earlier algorithm has had them observed."""
        return "moments" in vars(self)

    @property
    def scaling_groups(self) -> list[ScalingGroup]:
        """Where a factor can move from one module to the next. An algorithm that asks `needs_family`."""
        return scaling_groups(self._plan.anatomy.layers_in(self.index), self.layers)


class Algorithm:
    """One algorithm, for one job. A subclass overrides the steps that it has."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan = plan
        self.device = device

    def transform_outside(self, values: Values) -> Values:
        """Returns the tensors outside the blocks as the model should have them. No text has been seen yet."""
        return values

    def transform_block(self, index: int, values: Values) -> Values:
        """Returns a block's tensors as the model should have them. No text has been through it yet."""
        return values

    def prepare(self, block: Block) -> None:
        """Changes what all of the block's experts share. It comes first, since `apply` may get them in groups."""

    def apply(self, block: Block) -> None:
        """Changes the block's weights in place, before they are rounded."""

    def quark_config(self) -> Any:
        """Its entry in the export's config, which tells a checker how far the weights may be from the source's."""
        return None
