"""Finds the fewest GPUs that serve a number of sequences at once, and how to lay the model out on them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from hyperquant.config import catalog
from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.layer import Layer, experts_among
from hyperquant.planning import rules
from hyperquant.planning.fit import Fit, KvCache, Weights, estimate_fit, kv_cache_of, served_context

_SIZES_OF_A_SERVER = (1, 2, 4, 8, 16, 32)
_GPUS_IN_A_MACHINE = 8


def layout_words(tp: int, dp: int) -> list[str]:
    """The settings for a server with this layout."""
    return [f"{key}={count}" for key, count in (("tp", tp), ("dp", dp)) if count > 1]


@dataclass(frozen=True)
class Deployment:
    """A number of servers that are alike. Each has `dp` groups of `tp` GPUs."""

    gpus: int
    servers: int
    tp: int
    dp: int
    sequences: int
    """What all of them hold together."""

    def __str__(self) -> str:
        layout = [f"{self.servers} servers"] * (self.servers > 1) + layout_words(self.tp, self.dp)
        return f"{self.gpus} GPUs ({', '.join(layout)})" if layout else "1 GPU"


@dataclass(frozen=True)
class Serving:
    """A model in some schemes, on the request's GPU and engine."""

    request: Request
    model: Checkpoint
    anatomy: Anatomy
    schemes: Mapping[Layer, str]
    weights: Weights
    _caches: dict[tuple[int, bool], KvCache] = field(default_factory=dict)
    """They do not depend on the schemes, so all that `replace` makes of this one share them."""

    @classmethod
    def as_released(cls, request: Request, source: Checkpoint, anatomy: Anatomy) -> "Serving":
        """The source itself, with each layer in the scheme in which it is stored."""
        encoded = source.encoded_weights
        schemes = {layer: str(encoded[layer.tensor].scheme) for layer in anatomy.layers if layer.tensor in encoded}
        weights = Weights.of(source.stored_bytes, anatomy.layers, source.stored_bytes_of)
        return cls(request, source, anatomy, schemes, weights)

    def fit_on(self, tp: int, dp: int = 1) -> Fit:
        """Estimates how it fits one server of `dp` groups of `tp` GPUs."""
        request, in_fp8 = self.request, bool(self.request.recipe.kv_cache)
        if (tp, in_fp8) not in self._caches:
            self._caches[tp, in_fp8] = kv_cache_of(self.model, self.anatomy, tp, in_fp8)
        weights = self.weights.in_a_group(tp, dp)
        return estimate_fit(self.model, self._caches[tp, in_fp8], weights, request.gpu, tp, request.context, dp)

    @cached_property
    def experts(self) -> int:
        """How many routed experts a block has."""
        return max(experts_among(self.anatomy.layers_in(block)) for block in range(len(self.anatomy.blocks)))

    def mistakes(self) -> Iterator[Problem]:
        """Yields a problem if no scheme could be served with the request's context or dp."""
        request = self.request
        longest = served_context(self.model)
        if request.context and longest and request.context > longest:
            yield Problem("context", f"The model takes {longest:,} tokens at most.", "Lower it.")
        if request.dp > 1 and (why := self._why_no_dp(request.tp * request.dp)):
            yield Problem("dp", f"It cannot be {request.dp}: {why}.", "Leave it out.")

    def _why_no_dp(self, gpus: int) -> str | None:
        """Why this many GPUs cannot each take some of the experts whole, or None if they can."""
        engine, experts = self.request.loader, self.experts
        if not engine.serve.expert_parallel:
            return f"hyperquant knows no flags for it in {engine.title}"
        if not experts:
            return "the model has no experts, so each group would be a server of its own"
        return f"{gpus} GPUs cannot share {experts} experts evenly" if experts % gpus else None

    @cached_property
    def fewest_gpus(self) -> Deployment | None:
        """What serves the request's `concurrency`, or else one sequence. It is None if nothing is known to.

        Among equals it takes servers that fit one machine, then the fewest of them, and then the largest tp.
        """
        layouts = [(gpus // dp, dp) for gpus in _SIZES_OF_A_SERVER for dp in _SIZES_OF_A_SERVER if dp <= gpus]
        found = [deployment for tp, dp in layouts if (deployment := self._deployment(tp, dp))]
        return min(found, key=lambda it: (it.gpus, it.tp * it.dp > _GPUS_IN_A_MACHINE, it.servers, it.dp), default=None)

    def _deployment(self, tp: int, dp: int) -> Deployment | None:
        if (dp > 1 and self._why_no_dp(tp * dp)) or not (sequences := self.fit_on(tp, dp).sequences):
            return None
        # With dp, each GPU takes whole experts.
        cut = [(layer, scheme) for layer, scheme in self._kinds if dp == 1 or layer.kind != "experts"]
        if rules.head_misfit(self.model, tp) or any(rules.misfit(self.model, *kind, tp) for kind in cut):
            return None
        servers = math.ceil((self.request.concurrency or 1) / sequences)
        return Deployment(servers * tp * dp, servers, tp, dp, servers * sequences)

    @cached_property
    def _kinds(self) -> list[tuple[Layer, str]]:
        """One layer of each shape and scheme, among those whose scheme sets limits on how they are cut."""
        kinds = {(it.function, it.rows, it.columns, scheme): (it, scheme) for it, scheme in self.schemes.items()}
        return [(layer, scheme) for layer, scheme in kinds.values() if scheme in catalog.schemes()]
