"""The algorithms, a file each. conf/algorithms.yaml lists them, and CONTRIBUTING.md shows how to add one."""

import ast
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from hyperquant.config import catalog
from hyperquant.planning.algorithms import Declaration

if TYPE_CHECKING:
    from hyperquant.quantize.algorithms.base import Algorithm


def load_algorithm(name: str) -> "type[Algorithm]":
    """The class named ALGORITHM in the file of this name."""
    algorithm: type[Algorithm] = import_module(f"{__name__}.{name}").ALGORITHM
    return algorithm


@cache
def declarations() -> dict[str, Declaration]:
    """The DECLARATION in each algorithm's file, by the algorithm's name."""
    return {name: _read_declaration(Path(__file__).with_name(f"{name}.py")) for name in catalog.algorithms()}


def _read_declaration(file: Path) -> Declaration:
    """The file is read and not imported, since it imports torch, and a plan must take under a second."""
    for statement in ast.parse(file.read_bytes()).body:
        match statement:
            case ast.Assign(targets=[ast.Name("DECLARATION")], value=ast.Call(keywords=keywords)):
                fields = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
                return Declaration(**fields)
    raise ValueError(f"{file} needs `DECLARATION = Declaration(paper=…)`, with literal values")
