"""hyperquant schema"""

from hyperquant.cli.arguments import parser_for
from hyperquant.cli.json_output import print_json
from hyperquant.config.json_schema import recipe_schema


def main(words: list[str]) -> int:
    """Prints the JSON Schema of a recipe's file, and returns the exit code."""
    parser_for("schema", "Print the JSON Schema with which an editor completes and checks recipes.").parse_args(words)
    print_json(recipe_schema())
    return 0
