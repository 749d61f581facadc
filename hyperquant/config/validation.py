"""Checks data against a schema, and words every mistake in it."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from hyperquant.config.schema import Recipe, Settings
from hyperquant.core.errors import Problem, did_you_mean, shorten, suggest
from hyperquant.core.spelling import misspelt, nearest

# By pydantic's type of error, where its own message would not do.
_EXPECTED = {
    "bool_parsing": "It should be true or false",
    "bool_type": "It should be true or false",
    "int_parsing": "It should be a whole number",
    "float_parsing": "It should be a number",
    "model_type": "It should hold keys and values",
    "tuple_type": "It should be a list",
}


def without_mistakes(
    schema: type[BaseModel], data: dict[str, Any], origin: str
) -> tuple[dict[str, Any], list[Problem]]:
    """Return the data without the keys that `schema` refuses, and a problem for each of them.

    Checking can then go on with the rest. `origin` says in the problems where the data came from.
    """
    try:
        schema.model_validate(data)
    except ValidationError as invalid:
        valid = deepcopy(data)
        problems = []
        for error in invalid.errors():
            _remove(valid, error["loc"])
            problems.append(_explain(schema, error, origin))
        return valid, problems
    return data, []


def section(schema: type[BaseModel], key: object) -> type[BaseModel] | None:
    """Return the schema of the mapping under `key`, or None if that key holds no such mapping."""
    field = schema.model_fields.get(str(key))
    if field is None:
        return None
    # The annotation is the schema itself, or a union that has it, as in `Goal | None`.
    for kind in (field.annotation, *get_args(field.annotation)):
        if isinstance(kind, type) and issubclass(kind, BaseModel):
            return kind
    return None


def _remove(data: dict[Any, Any], path: Sequence[int | str]) -> None:
    key, *rest = path
    if rest and isinstance(data.get(key), dict):
        _remove(data[key], rest)
    else:
        data.pop(key, None)


def _explain(schema: type[BaseModel], error: ErrorDetails, origin: str) -> Problem:
    dotted_key = ".".join(str(part) for part in error["loc"])
    where = f"{origin}: {dotted_key[:120]}"
    if error["type"] == "mistake":
        return Problem(where, error["ctx"]["message"], error["ctx"]["fix"])
    if error["type"] == "extra_forbidden":
        for key in error["loc"][:-1]:
            schema = section(schema, key) or schema
        return _unknown_key(where, str(error["loc"][-1]), schema)
    if error["type"] == "missing":
        return Problem(where, "It has no default, so it cannot be left out or deleted.", "Give it a value.")
    if error["type"] == "string_too_short":
        return Problem(where, "It is empty.", "Give it a value. If that comes from a shell variable, set the variable.")
    expected = _EXPECTED.get(error["type"]) or error["msg"].replace("Input", "It")
    message = f"{expected}, but is {shorten(repr(error['input']))}."
    if error["type"] == "model_type" and error["loc"][-1:] == ("evaluation",):
        return Problem(where, message, "To measure nothing, set recipe.evaluation.text=null.")
    return Problem(where, message)


def _unknown_key(where: str, key: str, schema: type[BaseModel]) -> Problem:
    if key == "custom_mode":
        fix = (
            "Remove it: vLLM and SGLang read Quark's own format. In place of the mode fp8 use recipe=fp8, "
            "and in place of awq, recipe=int4_awq (for SGLang, with recipe.scheme=int4_wo_32)."
        )
        return Problem(where, "Quark's custom modes are legacy, and its awq mode writes corrupt keys.", fix)
    if schema is Recipe and key in Settings.model_fields:
        return Problem(where, "A recipe may not set this.", f"Pass {key}=… on the command line.")
    if schema is Settings and key in Recipe.model_fields:
        return Problem(where, "This key belongs to the recipe.", f"Did you mean recipe.{key}?")
    if schema is Recipe and key == "extends":
        return Problem(where, "Only a recipe's file can extend another.", "Name that recipe with recipe=.")
    if schema is Recipe and key == "defaults":
        fix = "To start from another recipe, use `extends:`, as in `extends: fp8`."
        return Problem(where, "A recipe has no defaults list, as Hydra's configs do.", fix)
    known = list(schema.model_fields)
    if schema is Recipe:
        known.append("extends")
    lower = _keys_below(schema)
    if key in lower:
        return Problem(where, "This key belongs in a section.", did_you_mean(lower[key]))
    close = misspelt(key, lower)
    if close and not nearest(key, known):
        return Problem(where, "Unknown key.", did_you_mean(lower[close[0]]))
    return Problem(where, "Unknown key.", suggest(key, known))


def _keys_below(schema: type[BaseModel]) -> dict[str, list[str]]:
    """Return each key in the schema's sections, with the dotted keys that end in it. A GPU's are left out."""
    found: dict[str, list[str]] = {}
    for name in schema.model_fields:
        inner = section(schema, name)
        if inner is None or name == "gpu":
            continue
        for key in inner.model_fields:
            found.setdefault(key, []).append(f"{name}.{key}")
        for key, dotted_keys in _keys_below(inner).items():
            found.setdefault(key, []).extend(f"{name}.{dotted}" for dotted in dotted_keys)
    return found
