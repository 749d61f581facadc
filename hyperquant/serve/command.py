"""The command that serves a model, from the engine's data in conf/."""

import shlex

from hyperquant.config import catalog
from hyperquant.config.schema import Request


def serve_command(request: Request, model: str, quantized: bool = True) -> str | None:
    if not catalog.engine(request.engine).serve.command:
        return None
    variables = [f"{name}={shlex.quote(value)}" for name, value in serve_variables(request).items()]
    return " ".join([*variables, shlex.join(serve_words(request, model, quantized))])


def serve_words(request: Request, model: str, quantized: bool) -> list[str]:
    serve = catalog.engine(request.engine).serve
    words = [
        *serve.command,
        *(serve.kv_cache if quantized and request.recipe.kv_cache else ()),
        *(serve.tensor_parallel if request.tp > 1 else ()),
        *(serve.context if request.context else ()),
        *(serve.trust_remote_code if request.trust_remote_code else ()),
    ]
    return [word.format(model=model, tp=request.tp, context=request.context) for word in words]


def serve_variables(request: Request) -> dict[str, str]:
    by_tag = catalog.engine(request.engine).serve.environment
    return {name: value for tag in by_tag if request.gpu.has_any((tag,)) for name, value in by_tag[tag].items()}
