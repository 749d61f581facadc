"""What a search may choose, and the ordinary recipe that a choice is."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from hyperquant.config.schema import Recipe, Request
from hyperquant.core.units import in_bytes
from hyperquant.model.anatomy import Layer
from hyperquant.planning.selection import Names

Picks = Sequence["Option"]
"""One for each decision."""


@dataclass(frozen=True)
class Option:
    scheme: str | None
    """None leaves the layers as they are."""
    bytes: int
    types: Mapping[Layer, str]
    """How each layer is stored. Only in a GGUF mixture does that differ from the scheme."""


@dataclass(frozen=True)
class Decision:
    """Layers that move together: those that an engine fuses or, in GGUF, all."""

    layers: tuple[Layer, ...]
    options: tuple[Option, ...]


@dataclass(frozen=True)
class Choices:
    request: Request
    """With the goal."""
    names: Names
    decisions: tuple[Decision, ...]
    other_bytes: int
    most_bytes: int | None
    """What the goal and the GPU allow."""

    @property
    def kl_limit(self) -> float | None:
        assert self.request.recipe.goal is not None
        return self.request.recipe.goal.kl_limit

    @property
    def max_gb(self) -> float | None:
        assert self.request.recipe.goal is not None
        return self.request.recipe.goal.max_gb

    @property
    def goal(self) -> str:
        if self.kl_limit is None:
            return f"the most faithful model of at most {in_bytes(self.most_bytes)}"
        return f"the smallest model with a KL divergence of at most {self.kl_limit:g}"

    @property
    def schemes(self) -> list[str]:
        return list(dict.fromkeys(o.scheme for decision in self.decisions for o in decision.options if o.scheme))

    @property
    def smallest(self) -> Picks:
        return [min(decision.options, key=lambda option: option.bytes) for decision in self.decisions]

    def bytes_of(self, picks: Picks) -> int:
        return self.other_bytes + sum(option.bytes for option in picks)

    def recipe(self, base: Recipe, picks: Picks) -> Recipe:
        """It has no goal. A limit on the KL divergence lives on as the gate."""
        # Reports name a model by this scheme, so it is the one that holds the most weights.
        weights = Counter[str]()
        for decision, option in zip(self.decisions, picks, strict=True):
            if option.scheme:
                weights[option.scheme] += sum(layer.rows * layer.columns for layer in decision.layers)
        main = weights.most_common(1)[0][0]
        patterns = defaultdict(list)
        for scheme in dict.fromkeys(option.scheme for option in picks if option.scheme != main):
            groups = [d.layers for d, option in zip(self.decisions, picks, strict=True) if option.scheme == scheme]
            patterns[scheme] = list(self._patterns(groups))
        excluded = (*base.exclude_layers, *patterns.pop(None, ()))
        layers = {pattern: scheme for scheme in patterns for pattern in patterns[scheme]} | base.layers
        limits = [limit for limit in (self.kl_limit, base.evaluation.max_kl) if limit is not None]
        evaluation = base.evaluation.model_copy(update={"max_kl": min(limits, default=None)})
        settled = {"goal": None, "scheme": main, "layers": layers, "exclude_layers": excluded, "evaluation": evaluation}
        return base.model_copy(update=settled | {"description": f"Found by a search for {self.goal}"})

    def _patterns(self, groups: list[tuple[Layer, ...]]) -> Iterator[str]:
        """Blocks that differ only in their last digit share a pattern."""
        blocks: dict[tuple[str, str], list[int]] = defaultdict(list)
        for layers in groups:
            for name in self._short_names(layers):
                stack, block, path = re.split(r"(?<=\.)(\d+)(?=\.)", name, maxsplit=1)
                blocks[stack, path].append(int(block))
        meant = {layer for layers in groups for layer in layers}
        for (stack, path), numbers in blocks.items():
            if (self.names.find(f"{stack}*{path}") or set()) <= meant:
                yield f"{stack}*{path}"
                continue
            for tens in sorted({number // 10 for number in numbers}):
                digits = "".join(str(number % 10) for number in numbers if number // 10 == tens)
                yield f"{stack}{tens or ''}{f'[{digits}]' if len(digits) > 1 else digits}{path}"

    def _short_names(self, layers: tuple[Layer, ...]) -> list[str]:
        first = layers[0]
        initials = "".join(sorted({layer.leaf[0] for layer in layers}))
        short = first.expert[0] if first.expert else f"{first.parent}.[{initials}]*_proj"
        return [short] if len(layers) > 1 and self.names.find(short) == set(layers) else [x.name for x in layers]
