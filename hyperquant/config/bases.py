"""The one rule for when a recipe's base holds, whether a recipe extends it or the command line overrides it.

A base belongs to the model that is named with it or before it, or else to the first one that is named after it. It is
dropped when another model takes that one's place. planning/inputs.py gives it back to a copy of the same adapter.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from hyperquant.core.locations import absolute


@dataclass(frozen=True)
class Base:
    """What recipes say of an adapter's base."""

    name: str | None = None
    revision: str | None = None
    digest: str | None = None
    adapter_digest: str | None = None
    """The digest of the model to which this base belongs."""


def held_and_dropped(layers: Iterable[Mapping[str, Any]]) -> tuple[Base, Base | None]:
    """Returns the base that holds once each layer of keys is laid over the one before, and any that was dropped."""
    model = None
    held = Base()
    dropped = None
    for keys in layers:
        if "model" in keys:
            if model is not None and not _is_same(keys["model"], model):
                if held.name or held.revision:
                    dropped = held
                held = Base()
            if held.name is None:
                # Whoever names an adapter accepts the base that it names.
                held = replace(held, digest=None)
            model = keys["model"]
        if "base_model" in keys:
            dropped = None
            if not _is_same(keys["base_model"], held.name):
                held = replace(held, revision=None)
            held = replace(held, name=keys["base_model"], digest=None)
        digests = keys.get("digests") or {}
        held = replace(
            held,
            revision=keys.get("base_revision", held.revision),
            digest=digests.get("base_model", held.digest),
            adapter_digest=digests.get("model", held.adapter_digest),
        )
    return held, dropped


def _is_same(name: object, other: object) -> bool:
    """Whether two names are one hub id, or lead to one folder."""
    if name == other:
        return True
    if name is None or other is None:
        return False
    path = absolute(str(name))
    return os.path.exists(path) and os.path.realpath(path) == os.path.realpath(absolute(str(other)))  # noqa: PTH110
