"""What the verbs' command lines have in common."""

from argparse import ArgumentParser
from typing import NoReturn

from hyperquant.core.errors import Problem, RequestError


class Parser(ArgumentParser):
    """An argument parser whose mistakes are reported like any other wrong request."""

    _takes_overrides = False

    def error(self, message: str) -> NoReturn:
        """Raises RequestError with argparse's message, where argparse would exit."""
        fix = f"See `{self.prog} --help`."
        if self._takes_overrides:
            fix = f"Settings are written as KEY=VALUE, with no dashes. {fix}"
        raise RequestError(Problem(self.prog, f"{message}.", fix))

    def add_overrides(self, about: str) -> None:
        """Adds any number of KEY=VALUE words."""
        self._takes_overrides = True
        self.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help=about)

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
