"""With no recipe: the source and every scheme on a GPU and an engine, and which of them to serve."""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from itertools import groupby

from hyperquant.config import catalog, recipes
from hyperquant.config.catalog import LayerKind, Rule, Support
from hyperquant.config.schema import Export, Recipe, Request
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError
from hyperquant.planning import matrix, rules
from hyperquant.planning.capacity import Deployment, Serving, layout_words
from hyperquant.planning.fit import context_to_fit
from hyperquant.planning.machine import this_machine
from hyperquant.planning.memory import task_bytes
from hyperquant.planning.narrow_layers import narrow_layers
from hyperquant.planning.needs import task_warnings
from hyperquant.planning.plan import Formats, Plan
from hyperquant.planning.released import released_weight, with_kept_layers
from hyperquant.planning.selection import Selection, condensed_layers, with_one_scheme
from hyperquant.planning.source import ONLY_A_CONFIG, OpenModels, gains_little

SOURCE = "source"
_KEYS_TAKEN = ("model", "revision", "base_model", "kv_cache", "export.format", "engine", "tp", "device")
_WORST_FIRST: tuple[Support, ...] = ("unsupported", "emulated", "weight-only", "native")


@dataclass(frozen=True)
class Option:
    """One way to serve the model."""

    name: str
    """That of a scheme or of a shipped recipe, or SOURCE for the model as it was released."""
    scheme: str
    engine: str
    bits_per_weight: float
    export_bytes: int
    support: Support
    is_native: bool
    """Whether the GPU multiplies in its narrow types, as it also does where a weight-only kernel rounds its inputs."""
    obstacle: str | None
    """An engine's rule that this model breaks in this scheme."""
    expected_loss: str | None
    """Its class in conf/schemes.yaml, if it is one of those that may be recommended."""
    fits: bool | None
    longest_context: int | None
    cache_tokens: int | None
    sequences: int | None
    """These four are for the request's tp and dp."""
    fewest_gpus: Deployment | None
    estimated_tokens_per_second: float | None
    """The bound that memory bandwidth puts on decoding one sequence."""

    @property
    def runs_well(self) -> bool:
        return self.support in matrix.RUNS_WELL and not self.obstacle


@dataclass(frozen=True)
class Options:
    """Every option for a model, the name of the one to take, and a sentence that says why and how."""

    model: str
    context: int
    options: tuple[Option, ...]
    recommended: str | None
    advice: str
    warnings: tuple[str, ...]
    task_memory_bytes: int
    """What scoring tasks would need, in any scheme, since the source is scored too."""
    task_warnings: tuple[Problem, ...]
    """If that is more than this machine has, what to do."""


def survey_options(request: Request, formats: Formats, models: OpenModels | None = None) -> Options:
    """Plans the request's model as it is and in each scheme that its engine may load, and recommends one."""
    model = (models or OpenModels()).open(request.model_copy(update={"is_preview": True}), formats)
    source = model.source
    anatomy = replace(model.anatomy, layers=condensed_layers(model.anatomy.layers))
    if source.file_format:
        request = request.model_copy(update={"engine": catalog.formats()[source.file_format].engines[0]})
    context = context_to_fit(request, source)
    as_it_is = Plan(request.model_copy(update={"context": context}), source, anatomy, Selection({}), formats)

    served = Serving.as_released(as_it_is.request, source, anatomy)
    if problems := [*served.mistakes(), *matrix.judge(request, request.loader, ())[0]]:
        raise RequestError(*problems)
    plans = dict(_plans(as_it_is))
    options = [_source_option(served), *(_option_of(name, plan, served) for name, plan in plans.items())]
    recommended, advice = _recommendation(request, as_it_is, options, plans)
    warnings = [] if source.files or request.params else [ONLY_A_CONFIG]
    of_a_recipe = [key for key in request.overridden if key.startswith("recipe.")]
    if unused := [key for key in of_a_recipe if key.removeprefix("recipe.") not in _KEYS_TAKEN]:
        warnings.append(f"With no recipe, {', '.join(unused)} has no part in the table or in its command.")
    for_tasks = task_bytes(as_it_is)
    of_tasks = tuple(task_warnings(for_tasks, this_machine(request.recipe.device)))
    return Options(source.name, context, tuple(options), recommended, advice, tuple(warnings), for_tasks, of_tasks)


def _plans(as_it_is: Plan) -> Iterator[tuple[str, Plan]]:
    """Yields the plans of the recipes for experts and of the schemes, each in the first format that runs it."""
    request, source, anatomy = as_it_is.request, as_it_is.source, as_it_is.anatomy
    entries = [request.recipe.format] if request.recipe.format.own_rules else list(catalog.formats().values())
    entries = [it for it in entries if request.engine in it.engines]
    if source.storage or source.merge:
        # It is expanded or merged only in memory, so no format can work on a copy of it on disk.
        entries = [it for it in entries if not it.source_copies]
    keys = {}
    if any(layer.role == "experts" for layer in anatomy.layers):
        keys = {name: recipes.shipped(name) for name in read_conf("schemes")["recipes_for_experts"]}
    keys |= {scheme: {"scheme": scheme} for entry in entries for scheme in entry.schemes}

    for name, shipped in keys.items():
        scheme, included = shipped["scheme"], shipped.get("include_layers")
        having = [entry for entry in entries if scheme in entry.schemes]
        if not having or (shipped.get("algorithm") and not as_it_is.can_run):
            continue
        kind: LayerKind = "experts" if included else "dense"
        loaders = [(entry, catalog.loader(request.engine, entry.name)) for entry in having]
        running = [it for it, loader in loaders if matrix.runs_well(matrix.rule_for(loader, request.gpu, scheme, kind))]
        entry = (running or having)[0]
        recipe = Recipe(scheme=scheme, kv_cache=request.recipe.kv_cache, export=Export(format=entry.export))
        asked = request.model_copy(update={"recipe": recipe})
        schemes = with_one_scheme(anatomy, scheme, entry).schemes
        narrow = narrow_layers(asked, source, schemes)
        schemes = {it: scheme for it in schemes if it not in narrow and (not included or it.role in included)}
        if running:
            yield name, with_kept_layers(replace(as_it_is, request=asked, selection=Selection(schemes)))[0]
        else:
            # Only its size matters, so the engine is not asked which other layers it would load as released.
            others = {it: released_weight(source, it) for it in anatomy.layers if it not in schemes}
            kept = {it: str(weight.scheme) for it, weight in others.items() if weight and entry.in_our_schemes}
            yield name, replace(as_it_is, request=asked, selection=Selection(schemes, kept=kept))


@cache
def _expected_losses() -> dict[str, str]:
    """The options that may be recommended, the most faithful first, each with its class."""
    return {name: loss for loss, names in read_conf("schemes")["preferred"].items() for name in names}


def _option_of(name: str, plan: Plan, source: Serving) -> Option:
    # What an option keeps as it was released runs well, so only what it rounds is judged.
    used = {(scheme, layer.kind) for layer, scheme in plan.selection.schemes.items()}
    found = [matrix.rule_for(plan.loader, plan.request.gpu, *kind) for kind in used]
    obstacles = plan.obstacles if all(map(matrix.runs_well, found)) else []
    serving = replace(source, request=plan.request, schemes=plan.selection.stored, weights=plan.weights)
    return _option(name, str(plan.recipe.scheme), serving, found, obstacles[0].message if obstacles else None)


def _source_option(serving: Serving) -> Option:
    """The engines have loaders of their own for releases, whose kernels are those of one of our formats."""
    request, source = serving.request, serving.model
    loaders = [catalog.loader(request.engine, name) for name in catalog.formats()]
    found = []
    for kind in {(scheme, layer.kind) for layer, scheme in serving.schemes.items()}:
        in_each = [matrix.rule_for(loader, request.gpu, *kind) for loader in loaders]
        found.append(max(in_each, key=lambda rule: _WORST_FIRST.index(rule.support)))
    obstacle = "An adapter must be merged first." if source.merge else None
    if unshared := rules.head_misfit(source, request.tp):
        obstacle = f"The model's {unshared} cannot be shared among {request.tp} GPUs."
    if source.file_format is None and request.engine not in catalog.default_format().engines:
        obstacle = f"{request.loader.title} needs it in another format."
    return replace(_option(SOURCE, SOURCE, serving, found, obstacle), expected_loss="none")


def _option(name: str, scheme: str, serving: Serving, found: list[Rule], obstacle: str | None) -> Option:
    request, size = serving.request, serving.weights.total
    support: Support = min((rule.support for rule in found), key=_WORST_FIRST.index, default="native")
    fit = serving.fit_on(request.tp, request.dp)
    bandwidth = (request.gpu.bandwidth_gb_s or 0) * 1e9
    # Without tensor parallelism each GPU holds whole layers, so they take turns.
    if request.loader.serve.tensor_parallel:
        bandwidth *= request.tp
    return Option(
        name=name,
        scheme=scheme,
        engine=request.engine,
        bits_per_weight=round(8 * size / serving.model.parameters, 2),
        export_bytes=size,
        support=support,
        is_native=all(rule.support == "native" or (rule.inputs_as and request.gpu.platform != "cpu") for rule in found),
        obstacle=obstacle,
        expected_loss=_expected_losses().get(name),
        fits=fit.fits,
        longest_context=fit.longest_context,
        cache_tokens=fit.cache_tokens,
        sequences=fit.sequences,
        fewest_gpus=serving.fewest_gpus if support in matrix.RUNS_WELL else None,
        estimated_tokens_per_second=round(bandwidth / _bytes_read_for_a_token(serving)) or None,
    )


def _bytes_read_for_a_token(serving: Serving) -> float:
    """A token reads one row of the embedding, and only the experts that it is routed to."""
    source, anatomy = serving.model, serving.anatomy
    experts = serving.experts or 1
    unread = serving.weights.experts * max(1 - (source.experts_per_token or experts) / experts, 0)
    if anatomy.embedding and not anatomy.head_is_embedding:
        unread += source.tensors[anatomy.embedding].elements * min(2, serving.weights.total / source.parameters)
    return serving.weights.total - unread


def _recommendation(
    request: Request, as_it_is: Plan, options: list[Option], plans: dict[str, Plan]
) -> tuple[str | None, str]:
    """The name of the option to take, if one fits, and the advice."""
    source, released = as_it_is.source, options[0]
    order = _expected_losses()
    ranked = [option for option in options[1:] if option.runs_well and option.name in order]
    classes = list(order.values())
    ranked.sort(key=lambda it: (classes.index(order[it.name]), not it.is_native, list(order).index(it.name)))
    if released.runs_well and source.encoded_weights:
        ranked = [released, *(option for option in ranked if not gains_little(source, option.export_bytes))]
    elif released.runs_well and not ranked:
        ranked = [released]
    if not ranked:
        return None, "No scheme runs well with this engine and tp."

    given = request.tp * request.dp
    if not request.concurrency:
        fitting = [option for option in ranked if option.fits is not False]
    else:
        most = given if request.names_its_gpus else math.inf
        fitting = [it for it in ranked if it.fits is None or (it.fewest_gpus and it.fewest_gpus.gpus <= most)]
    candidates = fitting or [option for option in ranked if option.fewest_gpus]
    if not candidates:
        return None, "Nothing that runs well here fits, even on 32 GPUs. Lower context."

    chosen, why = _weigh(candidates, request, as_it_is.request.context or 0)
    layout = chosen.fewest_gpus if request.concurrency or not fitting else None
    if chosen is released:
        advice = f"Serve it as it is. {why}."
    else:
        command = _command(request, chosen, plans[chosen.name], layout)
        advice = f"Take {chosen.name}. {why}. Make it with: hyperquant {command}"
    if fitting:
        return chosen.name, advice
    return None, f"Nothing that runs well here fits {given} x {request.gpu.name}, so use more. {advice}"


def _weigh(candidates: list[Option], request: Request, context: int) -> tuple[Option, str]:
    """Takes the most faithful, unless the best of a smaller class is native and needs at most half of its GPUs."""
    best = candidates[0]
    kernels = "native kernels" if best.is_native else "kernels"
    why = f"It is the most faithful choice that has {kernels} here"
    if best.name == SOURCE:
        why = f"It has {kernels} here and loses nothing"
    if best.fewest_gpus is None:
        return best, why

    load = f"{request.concurrency:,} sequences" if request.concurrency else "one sequence"
    for _, of_a_class in groupby(candidates, key=lambda option: option.expected_loss):
        other = next(of_a_class)
        if other.is_native and other.fewest_gpus and 2 * other.fewest_gpus.gpus <= best.fewest_gpus.gpus:
            rival = "the source" if best.name == SOURCE else best.name
            return other, (
                f"It has native kernels here and, for a {other.expected_loss} loss, serves {load} on "
                f"{other.fewest_gpus}, where {rival} takes {best.fewest_gpus.gpus}"
            )
    if best.sequences and not request.concurrency:
        return best, f"{why}, and it leaves room for {best.sequences:,} x {context:,} tokens of cache"
    return best, f"{why}, and it serves {load} on {best.fewest_gpus}"


def _command(request: Request, option: Option, plan: Plan, layout: Deployment | None) -> str:
    base = option.name
    if base == option.scheme:
        shipped = catalog.format_of_scheme(base).recipes
        base = next(shipped[pattern] for pattern in shipped if fnmatchcase(option.scheme, pattern))
    keys = recipes.shipped(base)
    words = [f"recipe={base}"]
    if keys.get("scheme") != option.scheme:
        words.append(f"recipe.scheme={option.scheme}")
    if keys.get("kv_cache") != request.recipe.kv_cache:
        words.append(f"recipe.kv_cache={request.recipe.kv_cache or 'null'}")
    if plan.recipe.format.own_rules:
        words.append(f"recipe.export.format={plan.recipe.export.format}")
    words += [f"gpu={request.gpu.name}", f"model={request.recipe.model if plan.source.files else 'ID'}"]
    words += [f"recipe.{key}={value}" for key in ("revision", "base_model") if (value := getattr(request.recipe, key))]
    if request.config_dir:
        words += ["--config-dir", str(request.config_dir)]
    words += layout_words(layout.tp, layout.dp) if layout else layout_words(request.tp, request.dp)
    if request.context:
        words.append(f"context={request.context}")
    if request.engine != catalog.default_format().engines[0]:
        words.append(f"engine={request.engine}")
    return shlex.join(words)
