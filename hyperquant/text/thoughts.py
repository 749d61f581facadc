"""Finds the thoughts that a model writes before its answer, by the marks in conf/thoughts.yaml."""

from hyperquant.core.conf import read_conf


def thought_marks() -> dict[str, str]:
    """Returns each mark that opens a model's thoughts, with the one that ends them."""
    return dict(read_conf("thoughts")["marks"])


def starts_thinking(prompt: str, answer: str) -> bool:
    """Returns whether the answer opens with thoughts, or goes on with thoughts that the prompt has opened."""
    return any(prompt.rstrip().endswith(opening) or answer.lstrip().startswith(opening) for opening in thought_marks())


def after_thoughts(answer: str) -> str | None:
    """Returns what follows the end of the thoughts in an answer, or None if none end in it."""
    for end in thought_marks().values():
        if end in answer:
            return answer.rpartition(end)[2].lstrip()
    return None
