"""hyperquant setup llamacpp"""

from pathlib import Path
from tempfile import TemporaryDirectory

from hyperquant.cli.arguments import parser_for
from hyperquant.core.console import console, inert
from hyperquant.core.log import libraries_logged_to
from hyperquant.core.progress import Progress
from hyperquant.formats.gguf.llamacpp import CONVERTER, PROGRAMS, locate
from hyperquant.formats.gguf.setup import set_up


def main(words: list[str]) -> int:
    """Fetches llama.cpp, prints where its programs are, and returns the exit code."""
    parser = parser_for("setup", "Fetch the programs that GGUF needs, unless they are there.", with_json=False)
    parser.add_argument("what", choices=["llamacpp"], type=str.lower)
    parser.parse_args(words)
    progress = Progress(console(stderr=True))
    with TemporaryDirectory() as folder, libraries_logged_to(Path(folder, "log"), progress.console):
        set_up(progress)
    for name in (*PROGRAMS, CONVERTER):
        console().print(inert(locate(name)))
    return 0
