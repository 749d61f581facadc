"""What a command needs beside a run's recipe, to make the same model again."""

from hyperquant.config.schema import Request
from hyperquant.core.locations import absolute


def settings_beside_the_recipe(request: Request) -> list[str]:
    """The request's KEY=VALUE words that no recipe can hold."""
    words = [f"gpu={request.gpu.name}", f"engine={request.engine}"]
    if request.tp > 1:
        words.append(f"tp={request.tp}")
    if request.context:
        words.append(f"context={request.context}")
    if request.task_dir:
        words.append(f"task_dir={absolute(request.task_dir)}")
    # With an algorithm, their number bears on the bytes.
    if (request.workers or 1) > 1 and request.recipe.algorithm:
        words.append(f"workers={request.workers}")
    if request.allow_emulated:
        words.append("allow_emulated=true")
    if request.trust_remote_code:
        words.append("trust_remote_code=true")
    return words
