"""Checks data against a schema, and words every mistake in it."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from hyperquant.config.schema import Recipe, Settings
from hyperquant.core.errors import Problem, suggest


def without_mistakes(
    schema: type[BaseModel], data: dict[str, Any], origin: str
) -> tuple[dict[str, Any], list[Problem]]:
    """The data without its wrong keys, so that checking can go on, and a problem for each of them."""
    try:
        schema.model_validate(data)
    except ValidationError as invalid:
        errors = invalid.errors()
        sound = deepcopy(data)
        for error in errors:
            _remove(sound, error["loc"])
        return sound, [_explain(schema, error, origin) for error in errors]
    return data, []


def section(schema: type[BaseModel], key: object) -> type[BaseModel] | None:
    """The schema of the mapping under `key`, if it has one."""
    annotation = getattr(schema.model_fields.get(str(key)), "annotation", None)
    kinds = (annotation, *get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def _remove(data: dict[Any, Any], path: Sequence[int | str]) -> None:
    key, *rest = path
    if rest and isinstance(data.get(key), dict):
        _remove(data[key], rest)
    else:
        data.pop(key, None)


def _explain(schema: type[BaseModel], error: ErrorDetails, origin: str) -> Problem:
    where = f"{origin}: {'.'.join(map(str, error['loc']))[:120]}"
    if error["type"] == "mistake":
        return Problem(where, error["ctx"]["message"], error["ctx"]["fix"])
    if error["type"] == "extra_forbidden":
        for key in error["loc"][:-1]:
            schema = section(schema, key) or schema
        return _unknown_key(where, str(error["loc"][-1]), schema)
    expected = {
        "model_type": "It should hold keys and values",
        "tuple_type": "It should be a list",
    }.get(error["type"], error["msg"].replace("Input", "It"))
    return Problem(where, f"{expected}, but is {repr(error['input'])[:80]}.")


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
    known = [*schema.model_fields, *(["extends"] if schema is Recipe else [])]
    return Problem(where, "Unknown key.", suggest(key, known))
