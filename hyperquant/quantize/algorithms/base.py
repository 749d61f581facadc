"""What an algorithm is, and what it is given to work on."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from hyperquant.config import catalog
from hyperquant.config.catalog import Scheme
from hyperquant.model.layer import Layer
from hyperquant.model.scaling import ScalingGroup, scaling_groups
from hyperquant.planning.plan import Plan
from hyperquant.quantize.grids import Grid
from hyperquant.quantize.moments import observe_moments
from hyperquant.quantize.routing import rarely_chosen_experts
from hyperquant.runtime.reader import Values
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.runtime.stream import Stream


class Block:
    """A loaded block, with the calibration text waiting before it. The recipe's algorithms get it in turn."""

    def __init__(
        self,
        plan: Plan,
        skeleton: Skeleton,
        index: int,
        stream: Stream,
        source_inputs: list[torch.Tensor],
        output_gradients: list[torch.Tensor] | None = None,
    ) -> None:
        self._plan = plan
        self.skeleton = skeleton
        self.index = index
        self.stream = stream
        self.source_inputs = source_inputs
        """What the unquantized model feeds this block, if an algorithm `needs_source_activations`."""
        self.output_gradients = output_gradients or []
        """The gradient at the unquantized block's output for each batch, if an algorithm `needs_gradients`."""
        self.search_grid: Callable[[torch.Tensor, Scheme, Grid, torch.Tensor], Grid] | None = None
        """If an earlier algorithm has set it, a search for a better grid than the one that spans a layer's weights."""
        quantized = [layer for layer in plan.anatomy.layers_in(index) if layer in plan.selection.schemes]
        self.rare_experts: list[str] = []
        """The experts that see too few tokens to learn from. They are rounded to nearest."""
        if plan.learns_from_text:
            self.rare_experts = rarely_chosen_experts(skeleton, stream, index, quantized)
        self.layers: dict[Layer, str] = {}
        """The layers that an algorithm may change, each with the name of its scheme."""
        for layer in quantized:
            if layer.role != "router" and layer.parent not in self.rare_experts:
                self.layers[layer] = plan.selection.schemes[layer]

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
    def moments(self) -> dict[Any, torch.Tensor]:
        """For each of `linears` that saw a token, its input's XᵀX if an algorithm `needs_hessians`, else the diagonal.

        They are observed once, so an algorithm that changes a layer's input must update them.
        """
        return observe_moments(self.linears, partial(self.stream.run_hooks, self.index), self._plan.needs_hessians)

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

    def transform_ends(self, values: Values) -> Values:
        """Returns the tensors outside the blocks as the model should have them. No text has been seen yet."""
        return values

    def transform_block(self, index: int, values: Values) -> Values:
        """Returns a block's tensors as the model should have them. No text has been through it yet."""
        return values

    def apply(self, block: Block) -> None:
        """Changes the block's weights in place, before they are rounded."""

    def quark_config(self) -> Any:
        """Its entry in the export's config, which tells a checker how far the weights may be from the source's."""
        return None
