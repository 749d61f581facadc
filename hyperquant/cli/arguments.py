"""What the verbs' command lines have in common."""

import json
from argparse import ArgumentParser
from typing import Any, NoReturn

from hyperquant.core.errors import Problem, RequestError


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise RequestError(Problem(self.prog, f"{message}.", f"See `{self.prog} --help`."))


def parser_for(verb: str, description: str, with_json: bool = True) -> Parser:
    parser = Parser(f"hyperquant {verb}", description=description, allow_abbrev=False)
    if with_json:
        parser.add_argument("--json", action="store_true", help="print JSON, and nothing else")
    return parser


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, default=str))
