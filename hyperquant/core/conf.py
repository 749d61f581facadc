"""Reads the YAML files in conf/, which hold what hyperquant knows as data."""

from functools import cache
from typing import Any

import yaml

from hyperquant.core.locations import CONF


@cache
def read_conf(name: str) -> Any:
    """The contents of conf/<name>.yaml. Every caller gets the same object, so none may change it."""
    return yaml.load((CONF / f"{name}.yaml").read_bytes(), yaml.CSafeLoader)


def names_in(group: str) -> list[str]:
    """The names of the files in a folder of conf/, such as the GPUs in conf/gpu."""
    return sorted(path.stem for path in (CONF / group).glob("*.yaml"))
