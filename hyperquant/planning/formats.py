"""What each format of export takes, and what it needs on this machine."""

from collections.abc import Iterator
from importlib.util import find_spec
from operator import attrgetter

from hyperquant.config import catalog
from hyperquant.config.schema import Recipe, Request
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.units import in_bytes
from hyperquant.formats.gguf.llamacpp import LlamaCpp
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.planning.fit import kv_cache_of
from hyperquant.planning.plan import Plan
from hyperquant.planning.size import onnx_bytes

_KEY = "recipe.export.format"
_LARGEST_PROTOBUF = 2**31 - 2**26


def recipe_mistakes(recipe: Recipe) -> Iterator[Problem]:
    kind = catalog.formats()[recipe.format]
    for key, name in [("scheme", recipe.scheme), *(("layers", name) for name in sorted(set(recipe.layers.values())))]:
        if name not in catalog.schemes_of(recipe.format):
            fix = f"Use {kind.advice}"
            if key == "scheme" and name in catalog.schemes_of("gguf"):
                fix = f"Set {_KEY}=gguf."
            yield Problem(f"recipe.{key}", f"{name} cannot be written as {kind.title}.", fix)
    for key in kind.lacks:
        if given := attrgetter(key)(recipe):
            fix = f"Set 'recipe.{key}={'[]' if isinstance(given, tuple) else 'null'}'."
            yield Problem(f"recipe.{key}", f"It does not work with {kind.title}.", fix)


def engine_refusals(request: Request) -> list[Problem]:
    engine, kind = catalog.engine(request.engine), catalog.formats()[request.recipe.format]
    if request.recipe.format in engine.formats:
        return []
    return [Problem("engine", f"{engine.title} does not load {kind.title}.", f"Use engine={kind.engine}.")]


def model_mistakes(plan: Plan) -> Iterator[Problem]:
    request, source, anatomy, name = plan.request, plan.source, plan.anatomy, plan.recipe.format
    if name == "gguf":
        yield from plan.gguf.problems()
    elif name != "safetensors" and any(layer.role in ("head", "router") for layer in plan.selection.schemes):
        yield Problem("recipe.layers", "In this format the head and the routers stay as they are.", "Leave them out.")
    if source.is_gguf and name != "gguf":
        yield Problem("model", "A GGUF file can only be made into another.", "Use recipe=gguf_q4_k_m, or safetensors.")
    if name == "gguf" and "auto_map" in source.config and not request.trust_remote_code:
        fix = "Read its .py files, then add trust_remote_code=true to the command."
        yield Problem("model", "llama.cpp's converter may run the code that comes with this model.", fix)
    if name == "onnx":
        if (in_fp32 := onnx_bytes(source, anatomy, {})) > _LARGEST_PROTOBUF:
            message = f"Quark writes an ONNX graph as one file of under 2 GiB in FP32, and this is {in_bytes(in_fp32)}."
            yield Problem(_KEY, message, "Use safetensors or gguf.")
        cache = kv_cache_of(source, anatomy, 1, in_fp8=False)
        if cache.state_bytes or any(cache.windows) or any(layer.role == "expert" for layer in anatomy.layers):
            message = "An ONNX graph is traced, which experts, sliding windows and Mamba layers do not survive."
            yield Problem(_KEY, message, "Use safetensors or gguf.")


def missing_tools(request: Request, source: Checkpoint) -> list[Problem]:
    kind = catalog.formats()[request.recipe.format]
    if kind.needs and not find_spec(kind.needs):
        fix = f'In a clone of hyperquant, run `pip install ".[{request.recipe.format}]"`.'
        return [Problem("recipe", f"{kind.title} needs the package {kind.needs}.", fix)]
    try:
        if request.recipe.format == "gguf":
            LlamaCpp(request).require_all(converts=not source.is_gguf)
    except RequestError as error:
        return list(error.problems)
    return []
