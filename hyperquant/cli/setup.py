"""hyperquant setup llamacpp"""

from pathlib import Path
from tempfile import TemporaryDirectory

from hyperquant.cli.arguments import parser_for
from hyperquant.llamacpp.programs import CONVERTER, PROGRAMS, locate
from hyperquant.llamacpp.setup import set_up
from hyperquant.log import libraries_logged_to
from hyperquant.progress import Progress
from hyperquant.report.text import console, inert


def main(words: list[str]) -> int:
    parser = parser_for("setup", "Fetch the programs that GGUF needs, unless they are there.", with_json=False)
    parser.add_argument("what", choices=["llamacpp"], type=str.lower)
    parser.parse_args(words)
    progress = Progress(console(stderr=True))
    with TemporaryDirectory() as folder, libraries_logged_to(Path(folder, "log"), progress.console):
        set_up(progress)
    for name in (*PROGRAMS, CONVERTER):
        console().print(inert(locate(name)))
    return 0
