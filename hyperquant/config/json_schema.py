"""The JSON Schema of a recipe's file, made from the pydantic schema and the short forms that its validators take."""

import re
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema, to_jsonable_python

from hyperquant.config import catalog
from hyperquant.config.plain_yaml import files_in
from hyperquant.config.schema import FlagOrFile, Listed, OffIsNull, Recipe, fp8_or_off, known_algorithm, known_scheme
from hyperquant.config.validation import section
from hyperquant.core.conf import read_conf
from hyperquant.core.locations import SHIPPED_RECIPES

Schema = dict[str, Any]

_NULL = {"type": "null"}
# Editors read a bare `yes` as text, and PyYAML reads 1e-2 as text. hyperquant takes both for what they mean.
_TRUTH_AS_TEXT = ("yes", "no", "on", "off", "true", "false")
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^\+?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"}


def recipe_schema() -> Schema:
    """Return the JSON Schema of a recipe's file, with the descriptions in conf/recipe_keys.yaml."""
    keys = schema_of(Recipe)["properties"]
    extends = {"type": ["string", "null"], "examples": sorted(files_in(SHIPPED_RECIPES))}
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A hyperquant recipe",
        "description": "How to quantize a model, and what to measure afterwards.",
        "type": "object",
        "minProperties": 1,
        "additionalProperties": False,
        "properties": {"extends": extends, **keys},
    }
    _describe(schema, "")
    return schema


def schema_of(model: type[BaseModel]) -> Schema:
    """Return the schema of a section. No key is required, since another file or the command line may give it."""
    properties = {}
    for name, field in model.model_fields.items():
        inner = section(model, name)
        properties[name] = schema_of(inner) if inner else _schema_of_value(model, name, field)
    return {"type": ["object", "null"], "additionalProperties": False, "properties": properties}


def choices(schema: Schema) -> list[str]:
    """Return the words that a key with this schema takes, if it takes only some."""
    words = [word for word in schema.get("enum", ()) if isinstance(word, str)]
    if schema.get("type") == "boolean":
        words += ["true", "false"]
    for option in schema.get("anyOf", ()):
        words += choices(option)
    return words


def _describe(schema: Schema, prefix: str) -> None:
    for name, inner in schema.get("properties", {}).items():
        inner["description"] = read_conf("recipe_keys").get(prefix + name, "")
        _describe(inner, f"{prefix}{name}.")


def _schema_of_value(model: type[BaseModel], name: str, field: FieldInfo) -> Schema:
    annotation: Any = field.annotation
    if field.metadata:
        annotation = Annotated[annotation, *field.metadata]
    schema = TypeAdapter(annotation).json_schema(schema_generator=_AsTyped)
    if model is Recipe and name == "device":
        numbered = {"type": "string", "pattern": rf"^({_in_any_case('cuda:')})?\d{{1,2}}$"}
        number = {"type": "integer", "minimum": 0, "maximum": 99}
        schema = _any_of(_words(["auto", "cpu", "all", "cuda:0"], ["cuda", "gpu"]), numbered, number)
    elif model is Recipe and name in ("description", "layers"):
        schema = _any_of(schema, _NULL)
    if not field.is_required():
        schema["default"] = to_jsonable_python(field.get_default(call_default_factory=True))
    return schema


class _AsTyped(GenerateJsonSchema):
    """pydantic describes a value as its validator leaves it. This describes what the validator takes."""

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> Schema:
        validator = schema["function"]["function"]
        inner = super().function_before_schema(schema)
        off = _any_of({"enum": [None, False]}, _words([], ["none", "null", "off", "no"]))
        if validator is known_scheme:
            return _words(*catalog.scheme_names())
        if validator is known_algorithm:
            return _words(catalog.algorithms(), catalog.algorithm_aliases())
        if validator is fp8_or_off:
            return _any_of(_words(["fp8"], ["fp8_e4m3"]), off)
        if validator is Listed.func:
            alone = inner["items"]
            if "type" in alone:
                alone = {"type": "string"}
            return _any_of(inner, alone, _NULL)
        if validator in (OffIsNull.func, FlagOrFile.func):
            return _any_of(inner, off)
        if "enum" in inner:
            return _words(inner["enum"])
        return inner

    def str_schema(self, schema: core_schema.StringSchema) -> Schema:
        # A number stands for its digits, as in `revision: 1234567`.
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def float_schema(self, schema: core_schema.FloatSchema) -> Schema:
        return _any_of(super().float_schema(schema), _NUMBER_AS_TEXT)

    def bool_schema(self, schema: core_schema.BoolSchema) -> Schema:
        return _any_of(super().bool_schema(schema), _words([], _TRUTH_AS_TEXT))


def _words(offered: Iterable[str], also_taken: Iterable[str] = ()) -> Schema:
    """An editor offers the words of the enum. The pattern lets it accept aliases, and any letter case."""
    names = list(offered)
    spellings = "|".join(_in_any_case(word) for word in (*names, *also_taken))
    pattern = {"type": "string", "pattern": f"^({spellings})$"}
    if not names:
        return pattern
    return _any_of({"enum": names}, pattern)


def _in_any_case(word: str) -> str:
    """JSON Schema's patterns have no flag for this."""
    return re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", word.lower())


def _any_of(*options: Schema) -> Schema:
    flat = []
    for option in options:
        if list(option) == ["anyOf"]:
            flat += option["anyOf"]
        else:
            flat.append(option)
    return {"anyOf": flat}
