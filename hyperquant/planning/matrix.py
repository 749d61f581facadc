"""Looks up how well an engine runs a scheme on a GPU."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from hyperquant.config import catalog
from hyperquant.config.catalog import Engine, Gpu, LayerKind, Rule
from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem
from hyperquant.model.names import matches

RUNS_WELL = ("native", "weight-only")
_NO_RULE = Rule(support="unsupported", why="the engine has no loader for it")


@dataclass(frozen=True)
class _Feature:
    """Something that a recipe asks of the engine, with the rule that says how well it runs."""

    key: str
    """The setting that asks for it."""
    scheme: str | None
    subject: str
    rule: Rule
    fix: str


def rule_for(engine: Engine, gpu: Gpu, scheme: str, layers: LayerKind = "dense") -> Rule:
    """Returns the rule that says how well the engine runs the named scheme on this GPU, in this kind of layer."""
    rules = (rule for rule in engine.rules if rule.layers in (None, layers) and matches(scheme, rule.schemes))
    return first_match(rules, gpu)


def inputs_as(engine: Engine, gpu: Gpu, scheme: str, layers: LayerKind) -> str | None:
    """Returns the scheme whose rounding of activations the kernel applies to such layers, if it applies any."""
    rule = rule_for(engine, gpu, scheme, layers)
    if rule.support == "weight-only":
        return rule.inputs_as
    return scheme


def first_match(rules: Iterable[Rule], gpu: Gpu) -> Rule:
    """Returns the first of the rules that covers the GPU, or one that says "unsupported" if none does."""
    return next((rule for rule in rules if gpu.has_any(rule.gpus)), _NO_RULE)


def runs_well(rule: Rule) -> bool:
    """Returns whether the rule's support is real, that is, neither emulated nor missing."""
    return rule.support in RUNS_WELL


def judge(request: Request, engine: Engine, used: Iterable[tuple[str, LayerKind]]) -> tuple[list[Problem], list[str]]:
    """Returns the refusals and warnings for the `used` schemes, and for the recipe's KV cache and attention."""
    refusals: dict[tuple[str, str | None], Problem] = {}
    warnings = []
    for feature in _features(request, engine, sorted(used)):
        rule = feature.rule
        message = f"{feature.subject} is {rule.support} on {request.gpu.name} with {engine.title}"
        if rule.why:
            message += f": {rule.why}"
        message += "."

        # A scheme is refused once, even if it fails in dense layers and in experts.
        refused = (feature.key, feature.scheme)
        if rule.support == "emulated" and not request.allow_emulated:
            fix = f"{feature.fix} allow_emulated=true makes it anyway."
            refusals.setdefault(refused, Problem(feature.key, message, fix))
        elif rule.support == "unsupported":
            refusals.setdefault(refused, Problem(feature.key, message, feature.fix))
        elif rule.why:
            warnings.append(message)
    return list(refusals.values()), warnings


def is_emulated(request: Request, engine: Engine, used: Iterable[tuple[str, LayerKind]]) -> bool:
    """Returns whether the engine only emulates one of the `used` schemes, or the recipe's KV cache or attention."""
    return any(feature.rule.support == "emulated" for feature in _features(request, engine, sorted(used)))


def _features(request: Request, engine: Engine, used: list[tuple[str, LayerKind]]) -> Iterator[_Feature]:
    kinds = {kind for _, kind in used}
    for scheme, kind in used:
        key = "recipe.scheme" if scheme == request.recipe.scheme else "recipe.layers"
        subject = scheme
        if kind != "dense":
            subject += " for experts"
        rule = rule_for(engine, request.gpu, scheme, kind)
        fix = ""
        if not runs_well(rule):
            fix = _what_works(engine, request.gpu, scheme, kinds)
        yield _Feature(key, scheme, subject, rule, fix)

    if request.recipe.kv_cache:
        rule = first_match(engine.kv_cache, request.gpu)
        yield _Feature("recipe.kv_cache", None, "An FP8 KV cache", rule, "Set recipe.kv_cache=null.")
    if request.recipe.attention:
        rule = first_match(engine.attention, request.gpu)
        yield _Feature("recipe.attention", None, "FP8 attention", rule, "Set recipe.attention=null.")


def _what_works(engine: Engine, gpu: Gpu, scheme: str, kinds: set[LayerKind]) -> str:
    schemes = [name for name in catalog.schemes() if _works(engine, gpu, name, kinds)]
    if schemes:
        advice = f"On {gpu.name}, use {', '.join(schemes)}."
    else:
        advice = "Choose another engine, such as vllm."

    gpus = [other.name for other in catalog.gpus() if _works(engine, other, scheme, kinds)]
    if gpus:
        advice += f" {scheme} runs on {', '.join(gpus)}."
    for entry in catalog.formats().values():
        if scheme in entry.schemes and _works(catalog.loader(engine.name, entry.name), gpu, scheme, kinds):
            return f"{advice} With recipe.export.format={entry.export}, it runs on {gpu.name}."
    return advice


def _works(engine: Engine, gpu: Gpu, scheme: str, kinds: set[LayerKind]) -> bool:
    return all(runs_well(rule_for(engine, gpu, scheme, kind)) for kind in kinds)
