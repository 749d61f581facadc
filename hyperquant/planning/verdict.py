"""Judges a request: a plan, or every reason against it."""

from dataclasses import dataclass, field, replace

from hyperquant.config import catalog
from hyperquant.config.catalog import LayerKind
from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.units import in_gib
from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.locate import is_hub_id
from hyperquant.planning import algorithms, formats, goal, matrix, rules
from hyperquant.planning.evaluation import evaluation_mistakes
from hyperquant.planning.plan import Plan
from hyperquant.planning.selection import Names, Selection, select, without_idle_patterns
from hyperquant.planning.source import needs_remote_code, open_source, require_quantizable
from hyperquant.text.sources import resolve_text

_SHORTEST_USEFUL_CONTEXT = 1024


@dataclass
class Verdict:
    mistakes: list[Problem] = field(default_factory=list)
    """What is wrong with the request, wherever it is to be served."""
    refusals: list[Problem] = field(default_factory=list)
    """Why it would not run on this GPU and engine; on_unsupported=skip passes over these."""
    warnings: list[str] = field(default_factory=list)
    plan: Plan | None = None

    @property
    def reasons(self) -> list[Problem]:
        return self.mistakes + self.refusals


def judge(request: Request) -> Verdict:
    recipe, mistakes = resolve_text(request.recipe)
    request = request.model_copy(update={"recipe": recipe})
    verdict = Verdict([*mistakes, *algorithms.check_combination(recipe), *evaluation_mistakes(request)])
    if recipe.goal:
        return _judge_goal(request, verdict)
    if unwritable := list(formats.recipe_mistakes(recipe)):
        return Verdict([*verdict.mistakes, *unwritable])
    refusals = refusals_for_any_model(request)
    try:
        # A skip that no model could change needs no word from the hub.
        if refusals and request.on_unsupported == "skip" and is_hub_id(recipe.model or ""):
            verdict.refusals = refusals
        else:
            _judge_model(request, open_source(request), verdict)
    except RequestError as error:
        verdict.mistakes += error.problems
        verdict.refusals = refusals
    return verdict


def judge_for(request: Request, source: Checkpoint) -> Verdict:
    """For a resolved request whose model is open already."""
    verdict = Verdict()
    _judge_model(request, source, verdict)
    return verdict


def used_schemes(selection: Selection) -> set[tuple[str, LayerKind]]:
    return {(name, "experts" if layer.role == "expert" else "dense") for layer, name in selection.schemes.items()}


def refusals_for_any_model(request: Request) -> list[Problem]:
    """Every model has dense layers, so these need no look at it."""
    if request.recipe.scheme is None:
        return []
    return _judge_support(request, {(request.recipe.scheme, "dense")})[0]


def _judge_support(request: Request, used: set[tuple[str, LayerKind]]) -> tuple[list[Problem], list[str]]:
    """For Quark's schemes the matrix speaks first, since it says what runs instead."""
    (of_schemes, warnings), of_format = matrix.judge(request, used), formats.engine_refusals(request)
    return (of_schemes or of_format) if request.recipe.format == "safetensors" else (of_format or of_schemes), warnings


def _judge_goal(request: Request, verdict: Verdict) -> Verdict:
    """If the smallest choice passes, there is something to search among."""
    try:
        request = goal.prepared(request)
        source = open_source(request)
        require_quantizable(source, anatomy := anatomy_of(source))
        choices, verdict.refusals = goal.choices_for(request, source, anatomy)
        if choices is None:
            return verdict
        smallest = choices.recipe(request.recipe, choices.smallest)
        verdict.mistakes += formats.recipe_mistakes(smallest)
        _judge_model(request.model_copy(update={"recipe": smallest}), source, verdict)
    except RequestError as error:
        verdict.mistakes += error.problems
        return verdict
    assert verdict.plan is not None
    resolved = {key: getattr(verdict.plan.recipe, key) for key in ("model", "revision", "algorithm")}
    request = request.model_copy(update={"recipe": request.recipe.model_copy(update=resolved)})
    verdict.plan = replace(verdict.plan, choices=replace(choices, request=request))
    return verdict


def _judge_model(request: Request, source: Checkpoint, verdict: Verdict) -> None:
    anatomy = anatomy_of(source)
    require_quantizable(source, anatomy)
    if needs_remote_code(source) and not request.trust_remote_code:
        fix = "Read its .py files, then add trust_remote_code=true to the command."
        verdict.mistakes.append(Problem("model", f"{source.name} needs its own Python code to run.", fix))
    names = Names(anatomy)
    recipe, warnings = algorithms.without_balance_if_unknown(request.recipe, source)
    verdict.warnings += warnings
    recipe, idle = without_idle_patterns(recipe, names)
    if request.model_replaced or request.params:
        verdict.warnings += map(str, idle)
    else:
        verdict.mistakes += idle
    recipe = recipe.model_copy(update={"model": source.name, "revision": source.revision})
    request = request.model_copy(update={"recipe": recipe})

    selection, mistakes = select(recipe, anatomy, names)
    verdict.mistakes += [*mistakes, *algorithms.check_model(recipe, source)]
    verdict.refusals, warnings = _judge_support(request, used_schemes(selection))
    verdict.warnings += warnings
    engine = catalog.engine(request.engine)
    verdict.refusals += rules.check(rules.Subject(source, anatomy.layers, selection, engine, request.tp))
    verdict.plan = _judge_fit(Plan(request, source, anatomy, selection), verdict)
    verdict.mistakes += formats.model_mistakes(verdict.plan)
    verdict.warnings += verdict.plan.gguf.warnings() if recipe.format == "gguf" else ()


def _judge_fit(plan: Plan, verdict: Verdict) -> Plan:
    """Gives the plan, with a shorter context if the model's own does not fit and the user named none."""
    request, fit = plan.request, plan.fit
    if request.context and request.context > (
        trained := plan.source.setting("max_position_embeddings") or request.context
    ):
        verdict.mistakes.append(Problem("context", f"The model takes {trained:,} tokens at most.", "Lower it."))
    if fit.fits is not False:
        return plan
    assert fit.longest_context is not None
    where = f"{request.tp} x {request.gpu.name}"
    usable = fit.longest_context // _SHORTEST_USEFUL_CONTEXT * _SHORTEST_USEFUL_CONTEXT
    if usable and not request.context:
        verdict.warnings.append(f"On {where}, about {usable:,} of the model's {fit.context:,} tokens of context fit.")
        return replace(plan, request=request.model_copy(update={"context": usable}))
    needed = request.context or _SHORTEST_USEFUL_CONTEXT
    larger = (tp for tp in (2, 4, 8, 16) if tp > request.tp and not rules.head_misfit(plan.source, tp))
    enough = next((tp for tp in larger if (plan.fit_on(tp).longest_context or 0) >= needed), None)
    ways = [f"tp={enough}"] * bool(enough) + [f"context={usable}"] * bool(usable) + ["a scheme with fewer bits"]
    message = (
        f"It does not fit {where}: each has {in_gib(fit.memory_bytes)}, and {in_gib(fit.weights_bytes)} of "
        f"weights leave room for {fit.longest_context:,} tokens of context."
    )
    verdict.refusals.append(Problem("tp", message, f"Use {', or '.join(ways)}."))
    return plan
