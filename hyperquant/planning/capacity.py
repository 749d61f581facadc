"""Finds the fewest GPUs that serve a number of sequences at once, and how to lay the model out on them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial

from hyperquant.config import catalog
from hyperquant.config.schema import Request
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.layer import Layer, experts_among
from hyperquant.planning import rules
from hyperquant.planning.fit import Fit, KvCache, Weights, estimate_fit, kv_cache_of

# A server keeps to one machine of eight GPUs, unless the model does not fit there.
_SIZES_OF_A_SERVER = ((1, 2, 4, 8), (16,), (32,))


@dataclass(frozen=True)
class Deployment:
    """A number of servers that are alike. Each has `dp` groups of `tp` GPUs."""

    gpus: int
    servers: int
    tp: int
    dp: int
    sequences: int
    """What all of them hold together."""

    @property
    def words(self) -> list[str]:
        """The settings of one server."""
        return [f"{key}={count}" for key, count in (("tp", self.tp), ("dp", self.dp)) if count > 1]

    def __str__(self) -> str:
        layout = [f"{self.servers} servers"] * (self.servers > 1) + self.words
        return f"{self.gpus} GPUs ({', '.join(layout)})" if layout else "1 GPU"


@dataclass(frozen=True)
class Serving:
    """A model in some schemes, on the request's GPU and engine."""

    request: Request
    model: Checkpoint
    anatomy: Anatomy
    schemes: Mapping[Layer, str]
    weights: Weights

    def fit_on(self, tp: int, dp: int = 1) -> Fit:
        """Estimates how it fits one server of `dp` groups of `tp` GPUs."""
        request = self.request
        weights = self.weights.in_a_group(tp, dp)
        return estimate_fit(self.model, self._cache_on(tp), weights, request.gpu, tp, request.context, dp)

    @cached_property
    def _cache_on(self) -> Callable[[int], KvCache]:
        return cache(partial(kv_cache_of, self.model, self.anatomy, in_fp8=bool(self.request.recipe.kv_cache)))

    @cached_property
    def experts(self) -> int:
        """How many routed experts a block has."""
        return max(experts_among(self.anatomy.layers_in(block)) for block in range(len(self.anatomy.blocks)))

    def why_no_dp(self, gpus: int) -> str | None:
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

        Among equals it takes the fewest servers, and then the largest tp, which answers soonest.
        """
        for sizes in _SIZES_OF_A_SERVER:
            layouts = [(gpus // dp, dp) for gpus in sizes for dp in (1, 2, 4, 8, 16, 32) if dp <= gpus]
            found = [deployment for tp, dp in layouts if (deployment := self._deployment(tp, dp))]
            if found:
                return min(found, key=lambda deployment: (deployment.gpus, deployment.servers, deployment.dp))
        return None

    def _deployment(self, tp: int, dp: int) -> Deployment | None:
        if (dp > 1 and self.why_no_dp(tp * dp)) or not (sequences := self.fit_on(tp, dp).sequences):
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
