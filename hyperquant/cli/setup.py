"""hyperquant setup llamacpp"""

import re
from pathlib import Path
from tempfile import TemporaryDirectory

from hyperquant.cli.arguments import parser_for
from hyperquant.config import catalog
from hyperquant.core.conf import names_in
from hyperquant.core.console import console, inert
from hyperquant.core.log import libraries_logged_to
from hyperquant.core.progress import Progress
from hyperquant.formats import format_loaded_by


def main(words: list[str]) -> int:
    """Fetches an engine, prints where its programs are, and returns the exit code."""
    parser = parser_for("setup", "Fetch an engine's programs, unless they are there.", with_json=False)
    engines = [name for name in names_in("engines") if catalog.engine(name).has_setup]
    parser.add_argument("engine", choices=engines, type=_as_a_name)
    arguments = parser.parse_args(words)
    progress = Progress()
    with TemporaryDirectory() as folder, libraries_logged_to(Path(folder, "log"), progress.console):
        programs = format_loaded_by(arguments.engine).set_up(progress)
    for program in programs:
        console().print(inert(program))
    return 0


def _as_a_name(typed: str) -> str:
    """llama.cpp and llama-cpp are llamacpp."""
    return re.sub(r"[._-]", "", typed.lower())
