"""What the verbs' command lines have in common."""

from argparse import ArgumentParser
from typing import Any, NoReturn

from hyperquant.cli import json_output
from hyperquant.core.errors import Problem, RequestError


class Parser(ArgumentParser):
    """An argument parser whose mistakes are reported like any other wrong request."""

    def error(self, message: str) -> NoReturn:
        """Raises RequestError with argparse's message, where argparse would exit."""
        raise RequestError(Problem(self.prog, f"{message}.", f"See `{self.prog} --help`."))

    def add_config_dir(self) -> None:
        """Adds Hydra's --config-dir."""
        about = "a folder with your own gpu/NAME.yaml and recipe/NAME.yaml"
        self.add_argument("--config-dir", "-cd", metavar="DIR", help=about)


def with_config_dir(overrides: list[str], config_dir: str | None) -> list[str]:
    """Returns the overrides together with the value of --config-dir, as `request_from` takes them."""
    if config_dir is None:
        return overrides
    return [*overrides, f"--config-dir={config_dir}"]


def parser_for(verb: str, description: str, with_json: bool = True) -> Parser:
    """Returns a parser for `hyperquant VERB`, which takes --json unless `with_json` is false."""
    parser = Parser(f"hyperquant {verb}", description=description, allow_abbrev=False)
    if with_json:
        parser.add_argument("--json", action="store_true", help="print JSON, and nothing else")
    return parser


def print_json(data: Any) -> None:
    """Prints `data` as the command's one JSON document."""
    if not json_output.offer(data):
        json_output.write(data)
