"""The plan reads each algorithm's declaration without importing its file."""

from importlib import import_module
from pathlib import Path

import pytest

from hyperquant.config import catalog
from hyperquant.quantize import algorithms


@pytest.mark.parametrize("name", catalog.algorithms())
def test_the_declaration_that_is_read_is_the_one_that_is_imported(name):
    assert algorithms.declarations()[name] == import_module(f"{algorithms.__name__}.{name}").DECLARATION


def test_the_table_lists_every_algorithms_file():
    files = Path(algorithms.__file__).parent.glob("*.py")
    assert {file.stem for file in files if "\nALGORITHM = " in file.read_text()} == set(catalog.algorithms())
