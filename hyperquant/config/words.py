"""Field types for the words that a request may hold. Letter case never matters."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator
from pydantic_core import PydanticCustomError

from hyperquant.config import catalog
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import shorten, suggest


def mistake(message: str, fix: str) -> PydanticCustomError:
    """The error for a validator to raise, which reaches the user as a message and a fix."""
    return PydanticCustomError("mistake", "{message}", {"message": message, "fix": fix})


def one_of(kind: str, known: Collection[str]) -> BeforeValidator:
    """A validator for a field that takes one of the `known` words. Its error calls such a word a `kind`."""

    def validate(value: Any) -> str:
        return _word(value, kind, known, aliases={})

    return BeforeValidator(validate, json_schema_input_type=Literal[tuple(known)])


def _word(value: Any, kind: str, known: Collection[str], aliases: Mapping[str, str]) -> str:
    word = str(value).strip().lower()
    word = aliases.get(word, word)
    if word not in known:
        raise mistake(f"'{shorten(str(value))}' is not a known {kind}.", suggest(word, known))
    return word


def _scheme(value: Any) -> str:
    if str(value).lower() in read_conf("schemes")["unexportable"]:
        raise mistake(f"Quark cannot export and reload {value}.", "Use mxfp4, mxfp6_e2m3 or fp8.")
    spellings = {}
    aliases = {}
    for entry in catalog.formats().values():
        for name in entry.schemes:
            spellings[name.lower()] = name
        for alias, name in entry.aliases.items():
            aliases[alias.lower()] = name.lower()
    return spellings[_word(value, "scheme", spellings, aliases)]


def _algorithm(value: Any) -> str:
    return _word(value, "algorithm", catalog.algorithms(), catalog.algorithm_aliases())


def _null_if_off(value: Any) -> Any:
    # YAML reads a bare `no` or `off` as False.
    if value is False or str(value).lower() in ("none", "null", "off", "no"):
        return None
    return value


def _fp8_or_off(value: Any) -> str | None:
    if _null_if_off(value) is None:
        return None
    if str(value).lower() not in ("fp8", "fp8_e4m3"):
        raise mistake(f"'{shorten(str(value))}' is not a format that engines read here.", "Use fp8 or null.")
    return "fp8"


def _listed(value: Any) -> Any:
    if value is None:
        return ()
    if isinstance(value, str):
        return [value]
    return value


OffIsNull = BeforeValidator(_null_if_off)
Listed = BeforeValidator(_listed)
SchemeName = Annotated[str, BeforeValidator(_scheme)]
Fp8OrOff = Annotated[str | None, BeforeValidator(_fp8_or_off)]
Names = Annotated[tuple[str, ...], Listed]
Algorithms = Annotated[tuple[Annotated[str, BeforeValidator(_algorithm)], ...], Listed, OffIsNull]
