"""The command that serves a model, from the engine's data in conf/."""

import shlex
import shutil
from itertools import chain
from pathlib import Path

from hyperquant.config import catalog
from hyperquant.config.schema import Request
from hyperquant.core.locations import absolute
from hyperquant.formats import all_formats, format_loaded_by
from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.soundness import lacks_processor
from hyperquant.planning import matrix
from hyperquant.planning.patterns import Names
from hyperquant.planning.plan import Plan
from hyperquant.planning.released import with_kept_layers
from hyperquant.planning.selection import select


def serve_command(
    request: Request, model: str, quantized: bool = True, source: Checkpoint | None = None, in_fp32: bool = False
) -> str | None:
    """Returns the shell command that serves `model` as the request asks, or None if the engine has no server.

    `in_fp32` is for a model whose activations overflow the GPU's 16 bits. For the rest, see `serve_words`.
    """
    engine = catalog.engine(request.engine)
    if not engine.serve.command:
        return None
    words = [_program(request), *serve_words(request, model, quantized, source, speculates=True)[1:]]
    if in_fp32:
        words += engine.serve.fp32
    variables = [f"{name}={shlex.quote(value)}" for name, value in serve_variables(request).items()]
    return " ".join([*variables, shlex.join(words)])


def serve_words(
    request: Request, model: str, quantized: bool, source: Checkpoint | None = None, speculates: bool = False
) -> list[str]:
    """Returns the program and arguments that serve `model`.

    Only a quantized model gets the recipe's KV cache, and the flags that the engine's rules ask for. Some of those
    depend on the kinds of layer in the model, which its `source` tells. Measurements leave speculation off.
    """
    serve = catalog.engine(request.engine).serve
    words = list(serve.command)
    if quantized and request.recipe.kv_cache:
        words += serve.kv_cache
    if quantized:
        words += _advised_flags(request, source)
    if source and speculates and _has_usable_draft(request, source):
        words += serve.speculation
    if source and lacks_processor(source):
        words += serve.text_only
    if request.dp > 1:
        words += serve.expert_parallel
    elif request.tp > 1:
        words += serve.tensor_parallel
    if request.context:
        words += serve.context
    if request.trust_remote_code:
        words += serve.trust_remote_code
    sizes = {"tp": request.tp, "dp": request.dp, "gpus": request.tp * request.dp, "context": request.context}
    return [word.format(model=model, **sizes) for word in words]


def serve_variables(request: Request) -> dict[str, str]:
    """Returns the environment variables that the request's engine needs on its GPU."""
    variables: dict[str, str] = {}
    for gpu_tag, values in catalog.engine(request.engine).serve.environment.items():
        if request.gpu.has_any((gpu_tag,)):
            variables.update(values)
    return variables


def usual_program(engine: catalog.Engine, llamacpp_dir: str | None = None) -> Path | None:
    """Returns where the engine's program is when no path is given for it, or None if it is not installed."""
    return format_loaded_by(engine.name).find_program(engine.serve.command[0], llamacpp_dir)


def for_another_machine(command: str, engine: str, model_path: str, model: str) -> str:
    """Returns a run's serve command with no path in it: its program by name, and `model` in place of `model_path`."""
    words = [model if word == model_path else word for word in shlex.split(command)]
    for place, word in enumerate(words):
        is_variable = word.partition("=")[0].isidentifier() and "=" in word
        if not is_variable:
            words[place] = catalog.engine(engine).serve.command[0]
            break
    return shlex.join(words)


def _program(request: Request) -> str:
    """The program's name if a shell would find the right one by it, and else its path."""
    engine = catalog.engine(request.engine)
    name = engine.serve.command[0]
    if request.engine_path:
        if "/" in request.engine_path:
            # A link is not followed, since a program may go by the name that it is called with.
            return str(absolute(Path(request.engine_path).parent) / Path(request.engine_path).name)
        return request.engine_path
    found = usual_program(engine, request.llamacpp_dir)
    on_path = shutil.which(name)
    if found is None or (on_path and found.samefile(on_path)):
        return name
    return str(found.absolute())


def _has_usable_draft(request: Request, source: Checkpoint) -> bool:
    """A rotation leaves the draft head as it was, and so no longer fit for the model."""
    if source.setting("model_type") not in request.loader.drafts:
        return False
    is_rotated = any(catalog.declarations()[name].rotates for name in request.recipe.algorithm)
    return not is_rotated and bool(anatomy_of(source).draft)


def _advised_flags(request: Request, source: Checkpoint | None) -> list[str]:
    engine = request.loader
    rules = [rule for _, _, rule in matrix.rules_in_use(request, engine, used=())]
    may_need_flags = any(rule.flags and request.gpu.has_any(rule.gpus) for rule in engine.rules)
    if source and may_need_flags and not request.checkpoint:
        anatomy = anatomy_of(source)
        selection, _ = select(request.recipe, anatomy, Names(anatomy))
        plan, _ = with_kept_layers(Plan(request, source, anatomy, selection, all_formats()))
        for scheme, kind in sorted(plan.selection.used_schemes):
            rules.append(matrix.rule_for(plan.loader, request.gpu, scheme, kind))
    return list(chain.from_iterable(dict.fromkeys(rule.flags for rule in rules)))
