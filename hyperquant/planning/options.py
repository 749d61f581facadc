"""With no recipe: every scheme for a model and a GPU, and the one to take."""

import shlex
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from hyperquant.config import catalog, recipes
from hyperquant.config.catalog import FormatEntry, Support
from hyperquant.config.schema import Export, Recipe, Request
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.layer import experts_among
from hyperquant.planning import formats, matrix, rules
from hyperquant.planning.adapters import needs_merged_copy
from hyperquant.planning.fit import useful_context
from hyperquant.planning.machine import this_machine
from hyperquant.planning.memory import task_bytes
from hyperquant.planning.narrow_layers import narrow_layers
from hyperquant.planning.needs import task_warnings
from hyperquant.planning.plan import Capabilities, Plan
from hyperquant.planning.released import with_kept_layers
from hyperquant.planning.selection import Selection, condensed_layers, weights_in, with_one_scheme
from hyperquant.planning.source import OpenModels, gains_little

_WORST_FIRST: tuple[Support, ...] = ("unsupported", "emulated", "weight-only", "native")


@dataclass(frozen=True)
class Option:
    """What one scheme would make of the model."""

    scheme: str
    engine: str
    bits_per_weight: float
    export_bytes: int
    support: Support
    obstacle: str | None
    """An engine's rule that this model breaks in this scheme."""
    fits: bool | None
    longest_context: int | None
    estimated_tokens_per_second: float | None
    """The bound that memory bandwidth puts on decoding one sequence."""


@dataclass(frozen=True)
class Options:
    """Every option for a model, the scheme to take, and a sentence that says how to make it."""

    model: str
    options: tuple[Option, ...]
    recommended: str | None
    advice: str
    task_memory_bytes: int
    """What scoring tasks would need, in any scheme, since the source is scored too."""
    task_warnings: tuple[Problem, ...]
    """If that is more than this machine has, what to do."""


def survey_options(request: Request, capabilities: Capabilities) -> Options:
    """Plans the request's model in every scheme, and recommends the most faithful that runs well and fits."""
    model = OpenModels().open(request, capabilities)
    source = model.source
    anatomy = replace(model.anatomy, layers=condensed_layers(model.anatomy.layers))
    entries = [entry for entry in catalog.formats().values() if formats.takes_storage(entry, source)]
    entries = [entry for entry in entries if not needs_merged_copy(entry, source)]
    if request.recipe.format.own_rules:
        entries = [request.recipe.format]
    if source.file_format:
        entries = [catalog.formats()[source.file_format]]
        request = request.model_copy(update={"engine": entries[0].engines[0]})

    options: dict[str, Option] = {}
    for entry in entries:
        engine = _engine_to_list(entry, request.engine)
        for scheme in entry.schemes:
            if engine and scheme not in options:
                recipe = Recipe(scheme=scheme, export=Export(format=entry.export))
                context = request.context or useful_context(source)
                asked = request.model_copy(update={"recipe": recipe, "engine": engine, "context": context})
                selection = with_one_scheme(anatomy, scheme, entry)
                for layer in narrow_layers(asked, source, selection.schemes):
                    del selection.schemes[layer]
                options[scheme] = _option(with_kept_layers(Plan(asked, source, anatomy, selection, capabilities))[0])

    recommended, advice = _recommendation(request, source, options)
    for_tasks = task_bytes(Plan(request, source, anatomy, Selection({}), capabilities))
    warnings = task_warnings(for_tasks, this_machine(request.recipe.device))
    return Options(source.name, tuple(options.values()), recommended, advice, for_tasks, tuple(warnings))


def _engine_to_list(entry: FormatEntry, asked_for: str) -> str | None:
    """The engine with which a format's schemes are listed, or None if they are not."""
    if asked_for in entry.engines or entry == catalog.default_format():
        return asked_for
    if entry.always_listed:
        return entry.engines[0]
    return None


def _option(plan: Plan) -> Option:
    request = plan.request
    engine = plan.loader
    problem = next(rules.check(plan.subject), None) or next(plan.format_rules.problems(plan), None)
    supports = []
    for scheme, kind in plan.selection.used_schemes:
        supports.append(matrix.rule_for(engine, request.gpu, scheme, kind).support)

    bandwidth = (request.gpu.bandwidth_gb_s or 0) * 1e9
    # Without tensor parallelism each GPU holds whole layers, so they take turns.
    if engine.serve.tensor_parallel:
        bandwidth *= request.tp
    bytes_per_token = plan.export_bytes * _share_read_per_token(plan.source, plan.anatomy)
    return Option(
        scheme=str(plan.recipe.scheme),
        engine=engine.name,
        bits_per_weight=round(8 * plan.export_bytes / plan.source.parameters, 2),
        export_bytes=plan.export_bytes,
        support=min(supports, key=_WORST_FIRST.index),
        obstacle=problem.message if problem else None,
        fits=plan.fit.fits,
        longest_context=plan.fit.longest_context,
        estimated_tokens_per_second=round(bandwidth / bytes_per_token) or None,
    )


def _share_read_per_token(source: Checkpoint, anatomy: Anatomy) -> float:
    """A token reads one row of the embedding, and only the experts that it is routed to."""
    experts = max((experts_among(anatomy.layers_in(block)) for block in range(len(anatomy.blocks))), default=0) or 1
    idle_share = max(1 - (source.experts_per_token or experts) / experts, 0)
    unread = idle_share * weights_in(layer for layer in anatomy.layers if layer.role == "experts")
    if anatomy.embedding and not anatomy.head_is_embedding:
        unread += source.tensors[anatomy.embedding].elements
    return float(1 - unread / source.parameters)


def _recommendation(request: Request, source: Checkpoint, options: dict[str, Option]) -> tuple[str | None, str]:
    """The scheme to take, if there is one, and the advice."""
    advice = "No scheme runs well with this engine and tp."
    for scheme in read_conf("schemes")["preferred"]:
        option = options.get(scheme)
        if option is None or option.engine != request.engine:
            continue
        if option.obstacle or option.support not in matrix.RUNS_WELL:
            continue
        if source.storage and gains_little(source, option.export_bytes):
            advice = f"The model is in {source.storage.title} already, and nothing that runs well here is much smaller."
            continue
        if option.fits is False:
            advice = "Nothing that runs well here fits. Raise tp."
            continue
        reason = f"{scheme} is the most faithful choice that runs well here"
        if source.encoded_weights:
            reason = f"Of those smaller than the source, {reason}"
        if option.fits:
            reason += " and fits"
        return scheme, f"{reason}. Make it with: hyperquant {_command(request, scheme)}"
    return None, advice


def _command(request: Request, scheme: str) -> str:
    shipped = catalog.format_of_scheme(scheme).recipes
    base = next(shipped[pattern] for pattern in shipped if fnmatchcase(scheme, pattern))
    words = [f"recipe={base}"]
    if recipes.load(base)[0].get("scheme") != scheme:
        words.append(f"recipe.scheme={scheme}")
    if request.recipe.format.own_rules:
        words.append(f"recipe.export.format={request.recipe.export.format}")
    words += [f"gpu={request.gpu.name}", f"model={request.recipe.model or 'ID'}"]
    if request.recipe.base_model:
        words.append(f"recipe.base_model={request.recipe.base_model}")
    if request.config_dir:
        words += ["--config-dir", str(request.config_dir)]
    if request.tp > 1:
        words.append(f"tp={request.tp}")
    if request.engine != catalog.default_format().engines[0]:
        words.append(f"engine={request.engine}")
    return shlex.join(words)
