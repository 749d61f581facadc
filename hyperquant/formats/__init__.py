"""The formats of an export, a folder each. Outside its folder, nothing asks which format it is dealing with."""

from functools import cache
from importlib import import_module

from hyperquant.config import catalog
from hyperquant.formats.base import Format


@cache
def all_formats() -> dict[str, Format]:
    """The FORMAT of each folder that conf/formats.yaml lists, by its name. None of them imports torch."""
    return {name: import_module(f"{__name__}.{name}").FORMAT for name in catalog.formats()}


def format_named(name: str) -> Format:
    """The format with this name in conf/formats.yaml."""
    return all_formats()[name]


def format_loaded_by(engine: str) -> Format:
    """The first format that this engine loads."""
    return format_named(catalog.format_of_engine(engine).name)
