"""The algorithms, a file each. conf/algorithms.yaml declares them, and CONTRIBUTING.md shows how to add one."""

from importlib import import_module

from hyperquant.quantize.algorithms.base import Algorithm


def load_algorithm(name: str) -> type[Algorithm]:
    """The class named ALGORITHM in the file of this name."""
    algorithm: type[Algorithm] = import_module(f"{__name__}.{name}").ALGORITHM
    return algorithm
