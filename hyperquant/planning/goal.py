"""Turns a recipe's goal into the choices that this GPU, engine and tp can serve."""

import math
from collections.abc import Iterator
from dataclasses import replace

from hyperquant.config import catalog
from hyperquant.config.schema import Export, Request
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.units import in_bytes
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.architecture import can_be_run
from hyperquant.model.checkpoint import Checkpoint, bits_of
from hyperquant.model.engine_names import in_every_engine
from hyperquant.planning import algorithms
from hyperquant.planning.capacity import Serving
from hyperquant.planning.choices import Choices
from hyperquant.planning.fit import Weights, context_to_fit
from hyperquant.planning.kv_scales import as_the_engine_caches, without_unread_kv_scales
from hyperquant.planning.plan import Plan, with_recipe
from hyperquant.planning.selection import UNDECIDED, without_idle_patterns
from hyperquant.planning.source import OpenModel
from hyperquant.planning.unrunnable import needs_a_model

_KEY = "recipe.goal"
# Keeps an advised size above the least one when it is rounded to four digits.
_ROOM_FOR_ROUNDING = 1.0006


def prepared(request: Request) -> Request:
    """The request in the format of its engine, if that has one of its own. Raises RequestError for a senseless goal."""
    request = _with_effort(request)
    entry = catalog.format_of_engine(request.engine)
    if entry != catalog.default_format() and entry.size_margin:
        algorithm = () if "algorithm" in entry.lacks else request.recipe.algorithm
        request = with_recipe(request, export=Export(format=entry.export), algorithm=algorithm)
    if mistakes := list(_mistakes(request)):
        raise RequestError(*mistakes)
    return request


def choices_for(request: Request, model: OpenModel) -> tuple[Choices | None, list[Problem]]:
    """The choices, or why this GPU has none. Raises RequestError for a mistake in the request."""
    source, anatomy = model.source, model.anatomy
    if source.file_format:
        fix = f"Name a {catalog.formats()[source.file_format].title} type instead."
        raise RequestError(Problem("model", "A search needs the model in safetensors.", fix))

    # What the recipe's own patterns settle is not for the search to decide.
    cached, _ = without_unread_kv_scales(request, source, anatomy)
    recipe, _ = without_idle_patterns(cached.recipe, model.names)
    selection, mistakes = model.select(recipe.model_copy(update={"scheme": UNDECIDED}))
    if mistakes:
        raise RequestError(*mistakes)
    if any(layer.in_draft and scheme == UNDECIDED for layer, scheme in selection.schemes.items()):
        fix = "Leave mtp out, and give it a scheme as in 'recipe.layers={mtp: ptpc_fp8}'."
        raise RequestError(Problem("recipe.include_layers", "A search cannot choose the draft head's scheme.", fix))
    if UNDECIDED not in selection.schemes.values():
        raise RequestError(Problem("recipe.layers", "It leaves the search nothing.", "Remove some."))

    if not can_be_run(source, request.trust_remote_code):
        raise RequestError(needs_a_model(_KEY, source, "Name a scheme instead, such as ptpc_fp8."))
    open_plan = model.plan(request, as_the_engine_caches(selection, recipe, anatomy, request.loader))
    choices = open_plan.format_rules.choices(open_plan, model.names)
    choices = _with_one_scheme_for_the_cache(_without_indexers(choices), open_plan)
    if not choices.schemes:
        message = f"None of its schemes runs well for this model on {request.gpu.name} with {request.engine}."
        return None, [Problem(_KEY, message, "See those that do with `hyperquant plan gpu=… model=…`.")]
    return replace(choices, most_bytes=_most_bytes(choices, source, anatomy)), []


def _with_effort(request: Request) -> Request:
    """The request with the algorithms that its goal's effort stands for, if it names one."""
    recipe, efforts = request.recipe, read_conf("search")["efforts"]
    assert recipe.goal is not None
    if recipe.goal.effort is None:
        return request
    if list(recipe.algorithm) not in efforts.values():
        own = ", ".join(recipe.algorithm)
        message = f"An effort stands for a list of algorithms, and the recipe has its own: {own}."
        raise RequestError(Problem(f"{_KEY}.effort", message, "Keep one of the two."))
    return with_recipe(request, algorithm=tuple(efforts[recipe.goal.effort]))


def _without_indexers(choices: Choices) -> Choices:
    """No gradient reaches an indexer and short texts do not use it, so its errors would seem to cost nothing."""
    decisions = []
    for decision in choices.decisions:
        unquantized = tuple(option for option in decision.options if option.scheme is None)
        if unquantized and decision.layers[0].projection == "index_q":
            decision = replace(decision, options=unquantized)
        decisions.append(decision)
    return replace(choices, decisions=tuple(decisions))


def _with_one_scheme_for_the_cache(choices: Choices, plan: Plan) -> Choices:
    """SGLang refuses KV-cache scales on a layer that has an override, so all such layers share the global scheme."""
    if plan.loader.overrides_with_kv_cache or not plan.selection.kv_layers:
        return choices
    # The global scheme is also that of any layer on which an engine ignores overrides.
    schemes, tied = plan.selection.schemes, set(plan.selection.kv_layers)
    for names in in_every_engine(plan.source, plan.loader):
        tied.update(names.with_global_scheme(schemes))
    return choices.refusing_overrides_on({layer: scheme for layer, scheme in schemes.items() if layer in tied})


def _mistakes(request: Request) -> Iterator[Problem]:
    recipe = request.recipe
    goal = recipe.goal
    assert goal is not None
    if recipe.scheme:
        yield Problem("recipe.scheme", "A goal chooses it.", f"Narrow the choice with {_KEY}.schemes=[…] instead.")
    if goal.max_kl and goal.quality:
        yield Problem(_KEY, "A quality is a max_kl, and both are given.", "Keep one.")
    if goal.kl_limit and recipe.evaluation.text is None:
        yield Problem(_KEY, "There is no text to measure it on.", "Set recipe.evaluation.text.")
    if request.concurrency and not request.names_its_gpus:
        yield Problem(_KEY, "The fewest GPUs for a concurrency depend on what the search finds.", "Give tp or dp too.")

    entry = recipe.format
    if not entry.size_margin:
        yield Problem(_KEY, f"There is no search for {entry.name}.", "Name a scheme instead.")
        return
    for name in (*goal.schemes, *recipe.layers.values()):
        if name not in entry.schemes:
            yield Problem(f"{_KEY}.schemes", f"{name} cannot be written as {entry.title}.", f"Use {entry.advice}")
            return
    for name in goal.schemes:
        yield from algorithms.check_combination(recipe.model_copy(update={"scheme": name}))


def _most_bytes(choices: Choices, source: Checkpoint, anatomy: Anatomy) -> int | None:
    """The largest predicted size that the goal and the GPUs allow, or None if neither sets a limit."""
    request = choices.request
    margin = request.recipe.format.size_margin
    assert margin is not None
    least = choices.bytes_of(choices.smallest)
    limits = []
    if choices.max_gb:
        if choices.max_gb * 1e9 < least * margin:
            message = f"The smallest model that this GPU and engine can serve is {in_bytes(least)}."
            fix = f"Raise it to {least * margin / 1e9 * _ROOM_FOR_ROUNDING:.4g}."
            raise RequestError(Problem(f"{_KEY}.max_gb", message, fix))
        limits.append(choices.max_gb * 1e9)
    if (room := _room_on_the_gpus(request, source, anatomy)) is not None:
        limits.append(room)
    if not limits:
        return None
    # If only the smallest choice fits, and with a shorter context, that is the one.
    return max(least, int(min(limits) / margin))


def _room_on_the_gpus(request: Request, source: Checkpoint, anatomy: Anatomy) -> int | None:
    """The size up to which any choice fits the request's server, beside its sequences. None if that is unknown.

    The unquantized model has the most of what several GPUs each hold a copy of. So its size, with all the room that it
    leaves or lacks, is safe wherever the search spends its bytes.
    """
    weights = Weights.of(source.tensor_bytes, anatomy.layers, lambda layer: layer.elements * bits_of(source.dtype) // 8)
    request = request.model_copy(update={"context": context_to_fit(request, source)})
    fit = Serving(request, source, anatomy, {}, weights).fit_on(request.tp, request.dp)
    if fit.headroom_bytes is None:
        return None
    further_sequences = math.ceil((request.concurrency or 1) / request.dp) - 1
    return weights.total + request.tp * request.dp * (fit.headroom_bytes - further_sequences * fit.kv_cache_bytes)
