"""Looks up how well an engine runs a scheme on a GPU."""

from collections.abc import Collection, Iterable, Iterator

from hyperquant.config import catalog
from hyperquant.config.catalog import Engine, Gpu, LayerKind, Rule
from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem
from hyperquant.model.names import matches

RUNS_WELL = ("native", "weight-only")
_NO_RULE = Rule(support="unsupported", why="the engine has no loader for it")
_SWITCHES = {"kv_cache": "An FP8 KV cache", "attention": "FP8 attention"}
Used = Collection[tuple[str, LayerKind]]
"""Schemes, each with a kind of layer that has it."""


def rule_for(engine: Engine, gpu: Gpu, scheme: str, layers: LayerKind = "dense") -> Rule:
    """Returns the rule that says how well the engine runs the named scheme on this GPU, in this kind of layer."""
    rules = (rule for rule in engine.rules if rule.layers in (None, layers) and matches(scheme, rule.schemes))
    return first_match(rules, gpu)


def inputs_as(engine: Engine, gpu: Gpu, scheme: str, layers: LayerKind) -> str | None:
    """Returns the scheme whose rounding of activations the kernel applies to such layers, if it applies any."""
    rule = rule_for(engine, gpu, scheme, layers)
    return rule.inputs_as if rule.support == "weight-only" else scheme


def first_match(rules: Iterable[Rule], gpu: Gpu) -> Rule:
    """Returns the first of the rules that covers the GPU, or one that says "unsupported" if none does."""
    return next((rule for rule in rules if gpu.has_any(rule.gpus)), _NO_RULE)


def runs_well(rule: Rule) -> bool:
    """Returns whether the rule's support is real, that is, neither emulated nor missing."""
    return rule.support in RUNS_WELL


def rules_in_use(request: Request, engine: Engine, used: Used) -> Iterator[tuple[str, str, Rule]]:
    """Yields the name, the title and the rule of each `used` scheme, and of the recipe's KV cache and attention."""
    for scheme, kind in sorted(used):
        title = scheme if kind == "dense" else f"{scheme} for experts"
        yield scheme, title, rule_for(engine, request.gpu, scheme, kind)
    for key, title in _SWITCHES.items():
        if getattr(request.recipe, key):
            yield key, title, first_match(getattr(engine, key), request.gpu)


def judge(request: Request, engine: Engine, used: Used) -> tuple[list[Problem], list[str]]:
    """Returns the refusals and warnings for the `used` schemes, and for the recipe's KV cache and attention."""
    refusals: dict[str, Problem] = {}
    warnings = []
    for name, title, rule in rules_in_use(request, engine, used):
        why = f": {rule.why}" if rule.why else ""
        message = f"{title} is {rule.support} on {request.gpu.name} with {engine.title}{why}."
        if runs_well(rule) or (rule.support == "emulated" and request.allow_emulated):
            if rule.why:
                warnings.append(message)
            continue

        if name in _SWITCHES:
            key, fix = f"recipe.{name}", f"Set recipe.{name}=null."
        else:
            key = "recipe.scheme" if name == request.recipe.scheme else "recipe.layers"
            fix = _what_works(engine, request.gpu, name, {kind for _, kind in used})
        if rule.support == "emulated":
            fix += " allow_emulated=true makes it anyway."
        # A scheme is refused once, even if it fails in dense layers and in experts.
        refusals.setdefault(name, Problem(key, message, fix))
    return list(refusals.values()), warnings


def is_emulated(request: Request, engine: Engine, used: Used) -> bool:
    """Returns whether the engine only emulates one of the `used` schemes, or the recipe's KV cache or attention."""
    return any(rule.support == "emulated" for _, _, rule in rules_in_use(request, engine, used))


def _what_works(engine: Engine, gpu: Gpu, scheme: str, kinds: set[LayerKind]) -> str:
    schemes = [name for name in catalog.schemes() if _works(engine, gpu, name, kinds)]
    advice = f"On {gpu.name}, use {', '.join(schemes)}." if schemes else "Choose another engine, such as vllm."
    gpus = [other.name for other in catalog.gpus() if _works(engine, other, scheme, kinds)]
    if gpus:
        advice += f" {scheme} runs on {', '.join(gpus)}."
    for entry in catalog.formats().values():
        if scheme in entry.schemes and _works(catalog.loader(engine.name, entry.name), gpu, scheme, kinds):
            return f"{advice} With recipe.export.format={entry.export}, it runs on {gpu.name}."
    return advice


def _works(engine: Engine, gpu: Gpu, scheme: str, kinds: set[LayerKind]) -> bool:
    return all(runs_well(rule_for(engine, gpu, scheme, kind)) for kind in kinds)
