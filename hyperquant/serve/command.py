"""The command that serves a model, from the engine's data in conf/."""

import shlex

from hyperquant.config import catalog
from hyperquant.config.schema import Request


def serve_command(request: Request, model: str, quantized: bool = True) -> str | None:
    """Returns the shell command that serves `model` as the request asks, or None if the engine has no server."""
    if not catalog.engine(request.engine).serve.command:
        return None
    parts = []
    for name, value in serve_variables(request).items():
        parts.append(f"{name}={shlex.quote(value)}")
    parts.append(shlex.join(serve_words(request, model, quantized)))
    return " ".join(parts)


def serve_words(request: Request, model: str, quantized: bool) -> list[str]:
    """Returns the program and arguments that serve `model`. Only a quantized model gets the recipe's KV cache."""
    serve = catalog.engine(request.engine).serve
    words = list(serve.command)
    if quantized and request.recipe.kv_cache:
        words += serve.kv_cache
    if request.tp > 1:
        words += serve.tensor_parallel
    if request.context:
        words += serve.context
    if request.trust_remote_code:
        words += serve.trust_remote_code
    return [word.format(model=model, tp=request.tp, context=request.context) for word in words]


def serve_variables(request: Request) -> dict[str, str]:
    """Returns the environment variables that the request's engine needs on its GPU."""
    variables: dict[str, str] = {}
    for gpu_tag, values in catalog.engine(request.engine).serve.environment.items():
        if request.gpu.has_any((gpu_tag,)):
            variables.update(values)
    return variables
