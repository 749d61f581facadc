"""hyperquant compare RUN… [--format table|csv|json|markdown|html]"""

from pathlib import Path

from hyperquant.cli.arguments import parser_for
from hyperquant.cli.json_output import print_json
from hyperquant.core.console import console, write_plain
from hyperquant.core.locations import absolute
from hyperquant.core.result import Result
from hyperquant.core.run_files import RESULT, export_of, read_result
from hyperquant.jobs.provenance import changed_in_export
from hyperquant.report import comparison
from hyperquant.report.page import comparison_page

_AS_TEXT = {"csv": comparison.as_csv, "markdown": comparison.as_markdown, "html": comparison_page}


def main(words: list[str]) -> int:
    """Prints the runs that `words` name side by side, and returns the exit code."""
    parser = parser_for("compare", "Set runs side by side, and recommend one for each GPU.", with_json=False)
    parser.add_argument("runs", nargs="+", type=absolute, metavar="RUN", help="a run's folder, or a sweep's")
    formats = ["table", "csv", "json", "markdown", "html"]
    parser.add_argument("--format", default="table", type=str.lower, choices=formats)
    for name in ("csv", "json", "markdown"):
        parser.add_argument(f"--{name}", dest="format", action="store_const", const=name, help=f"--format {name}")
    arguments = parser.parse_intermixed_args(words)

    results = {}
    for path in arguments.runs:
        for folder in _runs_in(path):
            results[folder] = _as_it_is_now(folder)
    rows = comparison.compare(results)

    if arguments.format == "table":
        comparison.show_comparison(console(), rows)
    elif arguments.format == "json":
        print_json([row.figures() for row in rows])
    else:
        write_plain(_AS_TEXT[arguments.format](rows), end="")
    return 0


def _as_it_is_now(folder: Path) -> Result:
    """The run's result, with any change to its export since. A result that is kept without its export stands."""
    result = read_result(folder)
    export = export_of(result, folder)
    if not export.is_dir():
        return result
    return result.model_copy(update={"changed_since_verified": changed_in_export(result, export)})


def _runs_in(path: Path) -> list[Path]:
    """Returns the run folders that `path` stands for. It may be a result file, a run or a sweep."""
    if path.name == RESULT:
        return [path.parent]
    if (path / RESULT).exists():
        return [path]
    # If there are none, reading the path gives the error.
    return sorted(file.parent for file in path.glob(f"*/{RESULT}")) or [path]
