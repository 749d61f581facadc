"""Hydra's ~KEY, which deletes a key so that it has its default again, and ~KEY=VALUE, which does so only for VALUE."""

from copy import deepcopy
from typing import Any

from hydra import compose
from omegaconf import OmegaConf
from pydantic import BaseModel

from hyperquant.config import overrides
from hyperquant.config.schema import Recipe, Settings
from hyperquant.config.validation import section
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError, shorten, suggest

_IN_LAYERS = "~recipe.layers."


def without_deleted_patterns(recipe: Recipe, values: dict[str, str]) -> Recipe:
    """Return the recipe without the patterns that `values` delete from `layers`, and take those words out of `values`.

    Hydra cannot do this, since its keys hold no * or colon, and end at a dot.
    """
    layers = dict(recipe.layers)
    for key, expected in list(values.items()):
        pattern = key.removeprefix(_IN_LAYERS)
        if key.startswith(_IN_LAYERS) and pattern in layers and expected.lower() in ("", layers[pattern].lower()):
            del layers[pattern]
            del values[key]
    return recipe.model_copy(update={"layers": layers})


def checked(hydra_overrides: list[str]) -> list[str]:
    """Return the overrides without the deletions of keys that are unset, which Hydra would refuse.

    Raises RequestError for each key that does not exist or has another value. Hydra must be set up.
    """
    kept: list[str] = []
    problems = []
    for word in hydra_overrides:
        if not word.startswith("~"):
            kept.append(word)
            continue
        key, _, typed = word[1:].partition("=")
        config = compose("config", kept, return_hydra_config=True)
        value = OmegaConf.select(config, key, throw_on_resolution_failure=False)
        if OmegaConf.is_list(OmegaConf.select(config, key.rpartition(".")[0], throw_on_resolution_failure=False)):
            problems.append(Problem(key, "Hydra cannot delete from a list.", "Give the whole list instead."))
        elif value is None:
            problems += _unknown_key(key)
        elif typed and overrides.parsed(word) != value:
            message = f"It is {shorten(str(value))} and not {shorten(typed)}, so it cannot be deleted."
            problems.append(Problem(key, message, f"~{key} deletes it whatever it is."))
        else:
            kept.append(word)
    if problems:
        raise RequestError(*problems)
    return kept


def with_defaults(data: dict[str, Any]) -> dict[str, Any]:
    """Return a composed config with the defaults of its deleted keys. Those of a recipe are left to its schema."""
    defaults: dict[str, Any] = deepcopy(read_conf("config"))
    del defaults["defaults"]
    defaults["gpu"] = {"memory_gb": None, "bandwidth_gb_s": None}
    filled = defaults | data
    for key, value in defaults.items():
        if isinstance(value, dict) and isinstance(filled[key], dict):
            filled[key] = value | filled[key]
    return filled


def _unknown_key(key: str) -> list[Problem]:
    schema: type[BaseModel] | None = Settings
    for part in key.split("."):
        if schema is None:
            return [Problem(key, "There is no such entry to delete.", "--cfg job shows what there is.")]
        if part not in schema.model_fields:
            fix = suggest(part, schema.model_fields)
            if schema is Settings and part in Recipe.model_fields:
                fix = f"Did you mean ~recipe.{key}?"
            return [Problem(key, "There is no such key to delete.", fix)]
        schema = section(schema, part)
    return []
