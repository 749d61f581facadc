"""Checks data against a schema, and words every mistake in it."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from hyperquant.config.schema import Recipe, Settings
from hyperquant.core.errors import Problem, shorten, suggest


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
    if error["type"] == "model_type":
        expected = "It should hold keys and values"
    elif error["type"] == "tuple_type":
        expected = "It should be a list"
    else:
        expected = error["msg"].replace("Input", "It")
    return Problem(where, f"{expected}, but is {shorten(repr(error['input']))}.")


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
    known = list(schema.model_fields)
    if schema is Recipe:
        known.append("extends")
    return Problem(where, "Unknown key.", suggest(key, known))
