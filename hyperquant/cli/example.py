"""hyperquant example [DIR]"""

import shlex

from hyperquant.cli.arguments import parser_for
from hyperquant.core.console import inert, write_plain
from hyperquant.core.errors import Problem, RequestError, first_line
from hyperquant.core.files import write_whole
from hyperquant.core.locations import EXAMPLE_TASK, absolute


def main(words: list[str]) -> int:
    """Copies the example of a user's own task into the folder that `words` name, and returns the exit code."""
    parser = parser_for("example", "Copy a small lm-eval task, as a start for your own.", with_json=False)
    parser.add_argument("folder", nargs="?", default="tasks", metavar="DIR", help="where to put it; by default ./tasks")
    typed = parser.parse_args(words).folder
    folder = absolute(typed)
    files = sorted(EXAMPLE_TASK.iterdir())
    try:
        for file in files:
            copy = folder / file.name
            if copy.exists() and copy.read_bytes() != file.read_bytes():
                raise RequestError(Problem(str(copy), "It exists, and is not the example's.", "Name another folder."))
        folder.mkdir(parents=True, exist_ok=True)
        for file in files:
            write_whole(folder / file.name, file.read_text(encoding="utf-8"))
    except OSError as error:
        message = f"It cannot be written: {first_line(error)}."
        raise RequestError(Problem(str(folder), message, "Name another folder.")) from error

    job = ["hyperquant", "recipe=fp8", "gpu=mi300x", "model=ID", f"task_dir={typed}", "recipe.evaluation.tasks=tickets"]
    write_plain(inert(f"Wrote {' and '.join(file.name for file in files)} to {folder}."))
    write_plain(inert(f"To gate a job on it: {shlex.join(job)}"))
    return 0
