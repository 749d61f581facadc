"""What cannot be done with an adapter, since its merged model is never on disk."""

from collections.abc import Iterator
from pathlib import Path

from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem, RequestError
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.soundness import MERGE_THE_ADAPTER

NOT_ON_DISK = "The source is an adapter, and its merged model is not on disk for an engine to serve."
_SERVE_IT = "Merge it with peft, serve that model yourself, and add source_url=URL."
NO_SOURCE_TO_BENCH = Problem("bench", NOT_ON_DISK, _SERVE_IT)


def adapter_mistakes(request: Request, source: Checkpoint) -> Iterator[Problem]:
    """Yields a problem for each part of the request that needs the merged model's files."""
    if source.merge is None:
        return
    recipe = request.recipe
    if recipe.format.source_copies:
        message = f"{recipe.format.title} is made from a whole model on disk, and {source.name} is an adapter."
        yield Problem("model", message, f"{MERGE_THE_ADAPTER} Or use a recipe that writes safetensors.")
    if recipe.evaluation.tasks and recipe.evaluation.backend == "vllm":
        key = "recipe.evaluation.backend"
        yield Problem(key, NOT_ON_DISK, f"Set {key}=transformers.")
    if request.bench.enabled and not request.source_url:
        yield NO_SOURCE_TO_BENCH


def require_merged_server(source: Checkpoint, served_name: str) -> None:
    """Raises RequestError if the source is an adapter, and the server that stands for it has its base's name."""
    if source.merge is None or Path(served_name).name.lower() != Path(source.merge.base.name).name.lower():
        return
    message = f"This server's model is {served_name}, which is the adapter's base and not the fine-tune."
    fix = "Merge the adapter with peft, and serve that model under another name."
    raise RequestError(Problem("source_url", message, fix))
