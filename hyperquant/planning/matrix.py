"""Looks up how well an engine runs a scheme on a GPU."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from hyperquant.config import catalog
from hyperquant.config.catalog import Engine, Gpu, LayerKind, Rule
from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem

RUNS_WELL = ("native", "weight-only")
_NO_RULE = Rule(support="unsupported", why="the engine has no loader for it")


def rule_for(engine: Engine, gpu: Gpu, scheme: str, layers: LayerKind = "dense") -> Rule:
    return first_match(
        (
            rule
            for rule in engine.rules
            if rule.layers in (None, layers) and any(fnmatchcase(scheme, pattern) for pattern in rule.schemes)
        ),
        gpu,
    )


def first_match(rules: Iterable[Rule], gpu: Gpu) -> Rule:
    return next((rule for rule in rules if gpu.has_any(rule.gpus)), _NO_RULE)


def runs_well(rule: Rule) -> bool:
    return rule.support in RUNS_WELL


def judge(request: Request, used: Iterable[tuple[str, LayerKind]]) -> tuple[list[Problem], list[str]]:
    """Refusals and warnings for these schemes, and for the recipe's KV cache and attention."""
    refusals: dict[tuple[str, str], Problem] = {}
    warnings = []
    engine = catalog.engine(request.engine)
    for key, subject, rule, fix in _cells(request, engine, sorted(used)):
        why = f": {rule.why}" if rule.why else ""
        message = f"{subject} is {rule.support} on {request.gpu.name} with {engine.title}{why}."
        if rule.support == "emulated" and not request.allow_emulated:
            refusals.setdefault(key, Problem(key[0], message, f"{fix} allow_emulated=true makes it anyway."))
        elif rule.support == "unsupported":
            refusals.setdefault(key, Problem(key[0], message, fix))
        elif rule.why:
            warnings.append(message)
    return list(refusals.values()), warnings


def _cells(
    request: Request, engine: Engine, used: list[tuple[str, LayerKind]]
) -> Iterator[tuple[tuple[str, str], str, Rule, str]]:
    kinds = {kind for _, kind in used}
    for scheme, kind in used:
        key = "recipe.scheme" if scheme == request.recipe.scheme else "recipe.layers"
        subject = scheme if kind == "dense" else f"{scheme} for experts"
        rule = rule_for(engine, request.gpu, scheme, kind)
        yield (
            (key, scheme),
            subject,
            rule,
            "" if runs_well(rule) else _what_works(engine, request.gpu, scheme, kinds),
        )
    for part, subject in (("kv_cache", "An FP8 KV cache"), ("attention", "FP8 attention")):
        if getattr(request.recipe, part):
            rule = first_match(getattr(engine, part), request.gpu)
            yield (f"recipe.{part}", ""), subject, rule, f"Set recipe.{part}=null."


def _what_works(engine: Engine, gpu: Gpu, scheme: str, kinds: set[LayerKind]) -> str:
    def works(on: Gpu, name: str) -> bool:
        return all(runs_well(rule_for(engine, on, name, kind)) for kind in kinds)

    schemes = [name for name in catalog.schemes() if works(gpu, name)]
    gpus = [other.name for other in catalog.gpus() if works(other, scheme)]
    advice = [
        f"On {gpu.name}, use {', '.join(schemes)}." if schemes else "Choose another engine, such as vllm.",
        f"{scheme} runs on {', '.join(gpus)}." if gpus else "",
    ]
    return " ".join(filter(None, advice))
