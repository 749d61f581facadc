"""hyperquant import FILE"""

from hyperquant.cli.arguments import parser_for
from hyperquant.core.console import write_plain
from hyperquant.core.locations import absolute
from hyperquant.planning.importing import imported_recipe


def main(words: list[str]) -> int:
    """Prints our recipe for the file that `words` name, and returns the exit code."""
    parser = parser_for("import", "Print the recipe for one of llm-compressor's, or for a checkpoint.", with_json=False)
    parser.add_argument("file", metavar="FILE", help="a recipe in YAML, or a checkpoint's folder or config.json")
    write_plain(imported_recipe(absolute(parser.parse_args(words).file)).rstrip())
    return 0
