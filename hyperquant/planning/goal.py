"""Turns a recipe's goal into the choices that this GPU, engine and tp can serve."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from hyperquant.config import catalog
from hyperquant.config.schema import Export, Request
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.units import in_bytes
from hyperquant.formats.gguf.layout import GgufLayout
from hyperquant.model.anatomy import Anatomy, Layer
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.planning import algorithms, matrix, rules, size
from hyperquant.planning.choices import Choices, Decision, Option
from hyperquant.planning.fit import estimate_fit, kv_cache_of, useful_context
from hyperquant.planning.selection import Names, Selection, select, without_idle_patterns

_KEY = "recipe.goal"
# How far a predicted size may be short.
_SIZE_MARGINS = {"safetensors": 1.0002, "gguf": 1.005}


def prepared(request: Request) -> Request:
    """For llama.cpp the format is GGUF, which takes no algorithm. Raises RequestError for a senseless goal."""
    recipe = request.recipe
    if "gguf" in catalog.engine(request.engine).formats:
        recipe = recipe.model_copy(update={"export": Export(format="gguf"), "algorithm": ()})
    request = request.model_copy(update={"recipe": recipe})
    if mistakes := list(_mistakes(request)):
        raise RequestError(*mistakes)
    return request


def choices_for(request: Request, source: Checkpoint, anatomy: Anatomy) -> tuple[Choices | None, list[Problem]]:
    """The choices, or why this GPU has none."""
    if source.is_gguf:
        raise RequestError(Problem("model", "A search needs the model in safetensors.", "Name a GGUF type instead."))
    names, goal = Names(anatomy), request.recipe.goal
    assert goal is not None
    # What the recipe's own patterns settle is not for the search to decide.
    recipe = without_idle_patterns(request.recipe, names)[0].model_copy(update={"scheme": ""})
    selection, mistakes = select(recipe, anatomy, names)
    free = [layer for layer, scheme in selection.schemes.items() if not scheme]
    if mistakes or not free:
        raise RequestError(*mistakes or [Problem("recipe.layers", "It leaves the search nothing.", "Remove some.")])
    if recipe.format != "gguf" and not set(free).isdisjoint(selection.q_layers):
        message = "FP8 attention needs one scheme for all q projections, so a search cannot choose theirs."
        fix = "Settle it, as with 'recipe.layers={*self_attn: ptpc_fp8}', or set recipe.attention=null."
        raise RequestError(Problem("recipe.attention", message, fix))
    if recipe.format == "gguf":
        decisions, other_bytes = [_file_types(request, source, anatomy, selection)], 0
    else:
        decisions = [_schemes(request, source, group) for group in fused(free)]
        settled = {layer: scheme for layer, scheme in selection.schemes.items() if scheme}
        unties = size.unties_head(source, anatomy, recipe.algorithm, settled)
        smallest = [min(decision.options, key=lambda option: option.bytes) for decision in decisions]
        settled |= {layer: scheme for option in smallest for layer, scheme in option.types.items()}
        everything = size.file_bytes(size.export_tensors(source, anatomy, settled, unties))
        other_bytes = everything - sum(option.bytes for option in smallest)
    choices = Choices(request, names, tuple(decisions), other_bytes, None)
    if not choices.schemes:
        message = f"None of its schemes runs well for this model on {request.gpu.name} with {request.engine}."
        return None, [Problem(_KEY, message, "See those that do with `hyperquant plan gpu=… model=…`.")]

    margin, least = _SIZE_MARGINS[recipe.format], choices.bytes_of(choices.smallest)
    if goal.max_gb and goal.max_gb * 1e9 < least * margin:
        message = f"The smallest model that this GPU and engine can serve is {in_bytes(least)}."
        raise RequestError(Problem(f"{_KEY}.max_gb", message, f"Raise it to {least * margin / 1e9 * 1.0006:.4g}."))
    # If only the smallest choice fits, and with a shorter context, that is the one.
    limits = [goal.max_gb and goal.max_gb * 1e9, _room_on_gpus(request, source, anatomy)]
    most = min((max(least, int(limit / margin)) for limit in limits if limit is not None), default=None)
    return replace(choices, most_bytes=most), []


def fused(layers: list[Layer]) -> list[tuple[Layer, ...]]:
    groups = defaultdict(list)
    for layer in layers:
        groups[rules.fused_group(layer) or layer].append(layer)
    return [tuple(group) for group in groups.values()]


def _mistakes(request: Request) -> Iterator[Problem]:
    recipe, goal = request.recipe, request.recipe.goal
    assert goal is not None
    if recipe.scheme:
        yield Problem("recipe.scheme", "A goal chooses it.", f"Narrow the choice with {_KEY}.schemes=[…] instead.")
    if goal.max_kl and goal.quality:
        yield Problem(_KEY, "A quality is a max_kl, and both are given.", "Keep one.")
    if goal.kl_limit and recipe.evaluation.text is None:
        yield Problem(_KEY, "There is no text to measure it on.", "Set recipe.evaluation.text.")
    if recipe.format not in _SIZE_MARGINS:
        yield Problem(_KEY, f"There is no search for {recipe.format}.", "Name a scheme instead.")
    elif wrong := [
        name for name in (*goal.schemes, *recipe.layers.values()) if name not in catalog.schemes_of(recipe.format)
    ]:
        kind = catalog.formats()[recipe.format]
        yield Problem(f"{_KEY}.schemes", f"{wrong[0]} cannot be written as {kind.title}.", f"Use {kind.advice}")
    else:
        for name in goal.schemes:
            yield from algorithms.check_combination(recipe.model_copy(update={"scheme": name}))


def _schemes(request: Request, source: Checkpoint, layers: tuple[Layer, ...]) -> Decision:
    assert request.recipe.goal is not None
    engine = catalog.engine(request.engine)

    def first_that_suits(line: list[str]) -> str | None:
        fitting = (name for name in line if not any(rules.misfit(layer, name, request.tp) for layer in layers))
        kind: catalog.LayerKind = "experts" if layers[0].role == "expert" else "dense"
        cells = {name: matrix.rule_for(engine, request.gpu, name, kind) for name in fitting}
        # A rule with a caveat is taken only if the goal asks for its scheme.
        good = [name for name, rule in cells.items() if matrix.runs_well(rule) and (named or not rule.why)]
        emulated = [name for name, rule in cells.items() if rule.support == "emulated" and request.allow_emulated]
        return next(iter(good + emulated), None)

    named = [[scheme] for scheme in dict.fromkeys(request.recipe.goal.schemes)]
    firsts = map(first_that_suits, named or read_conf("search")["schemes"])
    options = [
        Option(name, sum(size.layer_bytes(x, name, source.dtype) for x in layers), dict.fromkeys(layers, name))
        for name in filter(None, firsts)
    ]
    unquantized = Option(None, sum(size.layer_bytes(layer, None, source.dtype) for layer in layers), {})
    return Decision(layers, (*options, unquantized))


def _file_types(request: Request, source: Checkpoint, anatomy: Anatomy, selection: Selection) -> Decision:
    assert request.recipe.goal is not None
    options = []
    for name in request.recipe.goal.schemes or read_conf("search")["gguf"]:
        schemes = {layer: scheme or name for layer, scheme in selection.schemes.items()}
        layout = GgufLayout(source, anatomy, replace(selection, schemes=schemes), name)
        if not any(layout.problems()):
            options.append(
                Option(name, layout.bytes, {x: kind for x, kind in layout.types.items() if x.block is not None})
            )
    return Decision(tuple(layer for layer in selection.schemes if layer.block is not None), tuple(options))


def _room_on_gpus(request: Request, source: Checkpoint, anatomy: Anatomy) -> int | None:
    cache = kv_cache_of(source, anatomy, request.tp, in_fp8=bool(request.recipe.kv_cache))
    context = request.context or useful_context(source)
    headroom = estimate_fit(source, cache, 0, request.gpu, request.tp, context).headroom_bytes
    return None if headroom is None else headroom * request.tp
