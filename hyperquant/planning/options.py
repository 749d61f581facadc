"""With no recipe: every scheme and GGUF type for a model and a GPU, and the one to take."""

import shlex
from dataclasses import dataclass

from hyperquant.config import catalog, recipes
from hyperquant.config.catalog import Support
from hyperquant.config.schema import Request
from hyperquant.core.conf import read_conf
from hyperquant.formats.gguf.layout import GgufLayout
from hyperquant.model.anatomy import Anatomy, anatomy_of
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.planning import matrix, rules, size
from hyperquant.planning.fit import estimate_fit, kv_cache_of, useful_context
from hyperquant.planning.selection import Selection
from hyperquant.planning.source import open_source, require_quantizable
from hyperquant.planning.verdict import used_schemes

_WORST_FIRST: tuple[Support, ...] = ("unsupported", "emulated", "weight-only", "native")


@dataclass(frozen=True)
class Option:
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
    model: str
    options: tuple[Option, ...]
    recommended: str | None
    advice: str


def survey_options(request: Request) -> Options:
    source = open_source(request)
    anatomy = anatomy_of(source)
    require_quantizable(source, anatomy)
    if source.is_gguf:
        request, names = request.model_copy(update={"engine": "llamacpp"}), catalog.schemes_of("gguf")
    else:
        nf4 = ["nf4"] * ("nf4" in catalog.engine(request.engine).formats)
        names = [*catalog.schemes(), *nf4, *catalog.schemes_of("gguf")]
    options = {name: _option(request, source, anatomy, name) for name in names}
    usable = [
        option
        for name in read_conf("schemes")["preferred"]
        if (option := options.get(name)) and option.support in matrix.RUNS_WELL and not option.obstacle
        if option.engine == request.engine
    ]
    best = next((option for option in usable if option.fits is not False), None)
    return Options(
        source.name, tuple(options.values()), best.scheme if best else None, _advice(request, source, best, usable)
    )


def _option(request: Request, source: Checkpoint, anatomy: Anatomy, name: str) -> Option:
    gpu, tp = request.gpu, request.tp
    selection = Selection({layer: name for layer in anatomy.layers if layer.role in ("dense", "expert")}, (), ())
    if name not in catalog.schemes_of("gguf"):
        engine = catalog.engine(request.engine)
        weights = size.file_bytes(size.export_tensors(source, anatomy, selection.schemes))
        obstacle = next(rules.check(rules.Subject(source, anatomy.layers, selection, engine, tp)), None)
    else:
        layout = GgufLayout(source, anatomy, selection, name)
        engine, weights, obstacle = catalog.engine("llamacpp"), layout.bytes, next(layout.problems(), None)
    cells = [matrix.rule_for(engine, gpu, *used).support for used in used_schemes(selection)]
    context = request.context or useful_context(source)
    fit = estimate_fit(source, kv_cache_of(source, anatomy, tp, in_fp8=False), weights, gpu, tp, context)
    # llama.cpp gives each GPU whole layers, so they take turns.
    bandwidth = (gpu.bandwidth_gb_s or 0) * 1e9 * (tp if engine.serve.tensor_parallel else 1)
    return Option(
        scheme=name,
        engine=engine.name,
        bits_per_weight=round(8 * weights / source.parameters, 2),
        export_bytes=weights,
        support=min(cells, key=_WORST_FIRST.index),
        obstacle=obstacle.message if obstacle else None,
        fits=fit.fits,
        longest_context=fit.longest_context,
        estimated_tokens_per_second=round(bandwidth / (weights * _share_read_per_token(source, anatomy))) or None,
    )


def _share_read_per_token(source: Checkpoint, anatomy: Anatomy) -> float:
    """A token reads one row of the embedding, and only the experts that it is routed to."""
    experts = source.setting("num_local_experts", "num_experts", "n_routed_experts") or 1
    idle_share = 1 - (source.setting("num_experts_per_tok") or experts) / experts
    unread = idle_share * sum(layer.rows * layer.columns for layer in anatomy.layers if layer.role == "expert")
    if anatomy.embedding and not anatomy.head_is_embedding:
        unread += source.tensors[anatomy.embedding].elements
    return float(1 - unread / source.parameters)


def _advice(request: Request, source: Checkpoint, best: Option | None, usable: list[Option]) -> str:
    if best is None:
        return (
            "Nothing that runs well here fits. Raise tp." if usable else "No scheme runs well with this engine and tp."
        )
    reason = f"{best.scheme} is the most faithful choice that runs well here"
    reason += "." if best.fits is None else " and fits."
    if best.scheme in catalog.schemes_of("gguf"):
        base = "gguf_q8_0" if best.scheme == "Q8_0" else "gguf_q4_k_m"
    elif "int4" in best.scheme:
        base = "int4_awq" if catalog.family_of(source.setting("model_type")) else "int4_gptq"
    else:
        base = best.scheme if best.scheme in recipes.available() else "ptpc_fp8"
    words = [f"recipe={base}"] + [f"recipe.scheme={best.scheme}"] * (recipes.load(base)[0].get("scheme") != best.scheme)
    words += [f"gpu={request.gpu.name}", f"model={request.recipe.model or 'ID'}"]
    words += [f"tp={request.tp}"] * (request.tp > 1) + [f"engine={request.engine}"] * (request.engine != "vllm")
    return f"{reason} Make it with: hyperquant {shlex.join(words)}"
