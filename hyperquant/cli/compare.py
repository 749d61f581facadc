"""hyperquant compare RUN… [--format table|csv|json|markdown|html]"""

from pathlib import Path

from hyperquant.cli.arguments import parser_for, print_json
from hyperquant.core.console import console
from hyperquant.core.locations import absolute
from hyperquant.core.run_files import RESULT, read_result
from hyperquant.report import comparison
from hyperquant.report.page import comparison_page


def main(words: list[str]) -> int:
    parser = parser_for("compare", "Set runs side by side, with the best trade-offs marked.", with_json=False)
    parser.add_argument("runs", nargs="+", type=absolute, metavar="RUN", help="a run's folder, or a sweep's")
    parser.add_argument(
        "--format", default="table", type=str.lower, choices=["table", "csv", "json", "markdown", "html"]
    )
    for name in ("csv", "json", "markdown"):
        parser.add_argument(f"--{name}", dest="format", action="store_const", const=name, help=f"--format {name}")
    arguments = parser.parse_intermixed_args(words)
    folders = dict.fromkeys(folder for path in arguments.runs for folder in _runs_in(path))
    rows = comparison.compare({folder: read_result(folder) for folder in folders})
    if arguments.format == "table":
        comparison.show_comparison(console(), rows)
    elif arguments.format == "json":
        print_json([row.figures() for row in rows])
    else:
        writers = {"csv": comparison.as_csv, "markdown": comparison.as_markdown, "html": comparison_page}
        print(writers[arguments.format](rows), end="")
    return 0


def _runs_in(path: Path) -> list[Path]:
    if path.name == RESULT:
        return [path.parent]
    inside = sorted(file.parent for file in path.glob(f"*/{RESULT}"))
    return [path] if (path / RESULT).exists() or not inside else inside
