"""The table of algorithms and their files agree."""

from pathlib import Path

from hyperquant.config.catalog import declarations
from hyperquant.quantize import algorithms


def test_the_table_lists_every_algorithms_file():
    files = Path(algorithms.__file__).parent.glob("*.py")
    assert {file.stem for file in files if "\nALGORITHM = " in file.read_text()} == set(declarations())
