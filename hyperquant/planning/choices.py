"""What a search may choose, and the ordinary recipe that a choice is."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import attrgetter

from hyperquant.config.schema import Recipe, Request
from hyperquant.core.units import in_bytes
from hyperquant.model.layer import FusedGroup, Layer
from hyperquant.planning.patterns import Names

_BLOCK_NUMBER = re.compile(r"(?<=\.)(\d+)(?=\.)")


@dataclass(frozen=True)
class Option:
    """One way to store the layers of a decision, and the bytes that they then take."""

    scheme: str | None
    """None leaves the layers as they are."""
    bytes: int
    types: Mapping[Layer, str]
    """How each layer is stored. That differs from the scheme only where the scheme is itself a mixture."""


Picks = Sequence[Option]
"""One for each decision."""


@dataclass(frozen=True)
class Decision:
    """Layers that get one scheme together, such as those that an engine fuses."""

    layers: tuple[Layer, ...]
    options: tuple[Option, ...]

    @property
    def smallest(self) -> Option:
        return min(self.options, key=attrgetter("bytes"))


@dataclass(frozen=True)
class Choices:
    """The decisions that a search makes, and the limits that it must keep."""

    request: Request
    """With the goal."""
    names: Names
    decisions: tuple[Decision, ...]
    other_bytes: int
    """The size of all that no decision changes."""
    bits: Mapping[str, float] = field(default_factory=dict)
    """The bits a weight of each type that is not in conf/schemes.yaml, from which its error is estimated."""
    most_bytes: int | None = None
    """What the goal and the GPU allow."""
    without_overrides: frozenset[Layer] = frozenset()
    """Layers on which the engine refuses an override, so that their scheme must be the recipe's own."""
    settled_scheme: str | None = None
    """The scheme that the recipe gives to some of those layers, if it does."""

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
        """The goal in words."""
        if self.kl_limit is None:
            return f"the most faithful model of at most {in_bytes(self.most_bytes)}"
        return f"the smallest model with a KL divergence of at most {self.kl_limit:g}"

    @property
    def schemes(self) -> list[str]:
        """Every scheme that some decision may take."""
        options = chain.from_iterable(decision.options for decision in self.decisions)
        return list(dict.fromkeys(option.scheme for option in options if option.scheme))

    @property
    def smallest(self) -> Picks:
        return [decision.smallest for decision in self.decisions]

    def bytes_of(self, picks: Picks) -> int:
        """The predicted size of the export with these picks."""
        return self.other_bytes + sum(option.bytes for option in picks)

    def recipe(self, base: Recipe, picks: Picks) -> Recipe:
        """`base` with these picks in place of its goal. A limit on the KL divergence lives on as the gate."""
        groups_by_scheme = defaultdict(list)
        weights = Counter[str]()
        for decision, option in zip(self.decisions, picks, strict=True):
            groups_by_scheme[option.scheme].append(decision.layers)
            if option.scheme:
                weights[option.scheme] += sum(layer.elements for layer in decision.layers)
        # Reports name a model by this scheme, so it is the one that holds the most weights, if the engine allows.
        main = self._scheme_without_override(picks) or weights.most_common(1)[0][0]

        excluded = list(base.exclude_layers)
        layers = {}
        for scheme, groups in groups_by_scheme.items():
            if scheme is None:
                excluded += patterns_for(self.names, groups)
            elif scheme != main:
                layers.update(dict.fromkeys(patterns_for(self.names, groups), scheme))

        limits = [limit for limit in (self.kl_limit, base.evaluation.max_kl) if limit is not None]
        settled = {
            "description": f"Found by a search for {self.goal}",
            "goal": None,
            "scheme": main,
            "layers": layers | base.layers,
            "exclude_layers": tuple(excluded),
            "evaluation": base.evaluation.model_copy(update={"max_kl": min(limits, default=None)}),
        }
        return base.model_copy(update=settled)

    def refusing_overrides_on(self, schemes: Mapping[Layer, str]) -> "Choices":
        """The same, with one decision for all of these layers. Each has the recipe's scheme for it, or UNDECIDED."""
        decisions = [each for each in self.decisions if schemes.keys().isdisjoint(each.layers)]
        tied = [each for each in self.decisions if not schemes.keys().isdisjoint(each.layers)]
        settled = next(filter(None, schemes.values()), None)
        if tied:
            joined = _joined(tied, settled)
            if not joined.options:
                return self  # The plan says why the engine refuses any choice.
            decisions.append(joined)
        return replace(self, decisions=tuple(decisions), without_overrides=frozenset(schemes), settled_scheme=settled)

    def _scheme_without_override(self, picks: Picks) -> str | None:
        for decision, option in zip(self.decisions, picks, strict=True):
            if option.scheme and not self.without_overrides.isdisjoint(decision.layers):
                return option.scheme
        return self.settled_scheme


def _joined(decisions: list[Decision], only_scheme: str | None) -> Decision:
    """One decision in place of these, with the options that all of them have."""
    options_by_scheme = defaultdict(list)
    for option in chain.from_iterable(decision.options for decision in decisions):
        options_by_scheme[option.scheme].append(option)
    joined = []
    for scheme, options in options_by_scheme.items():
        is_allowed = only_scheme is None or scheme in (only_scheme, None)
        if is_allowed and len(options) == len(decisions):
            types = dict(chain.from_iterable(option.types.items() for option in options))
            joined.append(Option(scheme, sum(option.bytes for option in options), types))
    return Decision(tuple(chain.from_iterable(decision.layers for decision in decisions)), tuple(joined))


def patterns_for(names: Names, groups: list[tuple[Layer, ...]]) -> Iterator[str]:
    """Few patterns that mean these groups of layers and no others."""
    meant = set(chain.from_iterable(groups))
    blocks: dict[tuple[str, str], list[int]] = defaultdict(list)
    for layers in groups:
        for name in _short_names(names, layers):
            stack, block, path = _BLOCK_NUMBER.split(name, maxsplit=1)
            blocks[stack, path].append(int(block))
    for (stack, path), numbers in blocks.items():
        in_every_block = f"{stack}*{path}"
        if names.find_all([in_every_block]) <= meant:
            yield in_every_block
        else:
            for pattern in _number_patterns(numbers):
                yield f"{stack}{pattern}{path}"


def _short_names(names: Names, layers: tuple[Layer, ...]) -> list[str]:
    """One pattern for a group of fused layers, if there is one that means no others; or else their names."""
    first = layers[0]
    if first.expert:
        short = first.expert.module
    else:
        initials = "".join(sorted({layer.leaf[0] for layer in layers}))
        ending = os.path.commonprefix([layer.leaf[::-1] for layer in layers])[::-1]  # noqa: RUF071 (no paths)
        short = f"{first.parent}.[{initials}]*{ending}"
    if len(layers) > 1 and names.find(short) == frozenset(layers):
        return [short]
    return [layer.name for layer in layers]


def in_fused_groups(layers: Iterable[Layer]) -> list[tuple[Layer, ...]]:
    """The layers, with those that engines run as one together, and each other one by itself."""
    groups: dict[FusedGroup | Layer, list[Layer]] = defaultdict(list)
    for layer in layers:
        groups[layer.fused_group or layer].append(layer)
    return [tuple(group) for group in groups.values()]


def _number_patterns(numbers: list[int]) -> Iterator[str]:
    """Numbers that differ only in their last digit share a pattern: 3, 12 and 15 give "3" and "1[25]"."""
    digits_by_tens: dict[int, str] = defaultdict(str)
    for number in numbers:
        digits_by_tens[number // 10] += str(number % 10)
    for tens, digits in sorted(digits_by_tens.items()):
        if len(digits) > 1:
            digits = f"[{digits}]"
        yield f"{tens or ''}{digits}"
