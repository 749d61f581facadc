"""What holds for the tensor names of any model, from conf/families/_any_model.yaml."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from hyperquant.core.conf import read_conf
from hyperquant.model.family import Part
from hyperquant.model.layer import Expert, Layer, Projection, Role

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
_AFTER_FIRST_NUMBER = re.compile(r"(?<=\d\.).*")


def of_any_model(key: str) -> Any:
    """One section of the file."""
    return read_conf("families/_any_model")[key]


@cache
def pattern(kind: str) -> re.Pattern[str]:
    """The regular expression that finds names of this kind, such as "embedding"."""
    return re.compile(of_any_model("patterns")[kind])


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether the name fits any of these patterns, in which * stands for anything."""
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def common_name(name: str) -> str:
    """One spelling for the names that checkpoints, transformers and Quark give to the same thing."""
    for spelling, common in _spellings():
        name = spelling.sub(common, name)
    return name


def as_pattern(name: str) -> str:
    """The name with a * for each number of a block or an expert."""
    return _NUMBER.sub("*", name)


def pattern_of(layer: Layer) -> str:
    """The pattern of a layer's name. In a draft head the first number stays, since it may be that of one more block."""
    prefix = block_prefix(layer.name) if layer.in_draft else ""
    return prefix + as_pattern(layer.name.removeprefix(prefix))


def block_prefix(name: str) -> str:
    """What the names of all tensors in this one's block start with. A name outside any block is returned whole."""
    return _AFTER_FIRST_NUMBER.sub("", name)


def expert_in(module: str) -> Expert | None:
    """Where this module lies among a block's experts, or None if it is not an expert's layer."""
    match = pattern("expert").search(module)
    if not match:
        return None
    return Expert(match[1], int(match[2]), common_name(module).rpartition(".")[2])


def name_when_fused(layer: Layer) -> str | None:
    """For a v projection, the name of the layer that holds q, k and v together in an engine."""
    if layer.projection != "v":
        return None
    return f"{layer.parent}.{usual_leaf('attention', 'qkv')}"


@cache
def usual_parts() -> dict[Role, Part]:
    """A block's parts as most of transformers' models name them."""
    return {role: Part(**fields) for role, fields in of_any_model("usual_parts").items()}


def usual_leaf(role: Role, projection: Projection) -> str:
    """The last word of this layer's usual name."""
    for leaf, its_projection in usual_parts()[role].layers.items():
        if its_projection == projection:
            return leaf
    raise KeyError(f"{role} has no usual name for {projection}")


def usual_name(block: int, role: Role, projection: Projection, expert: int = 0) -> str:
    """The module's name that most of transformers' models would give to this layer."""
    module = usual_parts()[role].module.replace("*", str(expert))
    return f"{usual_module('blocks')}.{block}.{module}.{usual_leaf(role, projection)}"


def usual_module(what: str) -> str:
    """The usual name of the "embedding", the "head", or the list of "blocks"."""
    return str(of_any_model("usual_modules")[what])


@cache
def _spellings() -> list[tuple[re.Pattern[str], str]]:
    return [(re.compile(spelling), common) for spelling, common in of_any_model("spellings").items()]


def norm_tensor(module: str, norm: str | None) -> str:
    """The name of the weight of a norm in this module's block."""
    return f"{block_prefix(module)}{norm}.weight"
