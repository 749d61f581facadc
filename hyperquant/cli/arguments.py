"""What the verbs' command lines have in common."""

import json
from argparse import ArgumentParser
from typing import Any, NoReturn

from hyperquant.core.console import write_plain
from hyperquant.core.errors import Problem, RequestError


class Parser(ArgumentParser):
    """An argument parser whose mistakes are reported like any other wrong request."""

    def error(self, message: str) -> NoReturn:
        """Raises RequestError with argparse's message, where argparse would exit."""
        raise RequestError(Problem(self.prog, f"{message}.", f"See `{self.prog} --help`."))


def parser_for(verb: str, description: str, with_json: bool = True) -> Parser:
    """Returns a parser for `hyperquant VERB`, which takes --json unless `with_json` is false."""
    parser = Parser(f"hyperquant {verb}", description=description, allow_abbrev=False)
    if with_json:
        parser.add_argument("--json", action="store_true", help="print JSON, and nothing else")
    return parser


def print_json(data: Any) -> None:
    """Prints `data` as indented JSON. A value that JSON lacks, such as a path, becomes a string."""
    write_plain(json.dumps(data, indent=2, default=str))
