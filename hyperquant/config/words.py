"""Field types for the words that a request may hold. Letter case never matters."""

from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator
from pydantic_core import PydanticCustomError

from hyperquant.core.conf import read_conf
from hyperquant.core.errors import suggest

ALGORITHMS = ("rotation", "smoothquant", "autosmoothquant", "awq", "balance", "clip", "gptq", "gptaq", "qronos")
ALGORITHM_ALIASES = {"quarot": "rotation"}


def mistake(message: str, fix: str) -> PydanticCustomError:
    return PydanticCustomError("mistake", "{message}", {"message": message, "fix": fix})


def _word(value: Any, kind: str, known: Collection[str], aliases: Mapping[str, str] | None = None) -> str:
    word = str(value).strip().lower()
    word = (aliases or {}).get(word, word)
    if word not in known:
        raise mistake(f"'{str(value)[:80]}' is not a known {kind}.", suggest(word, known))
    return word


def one_of(kind: str, known: Callable[[], Collection[str]]) -> BeforeValidator:
    return BeforeValidator(lambda value: _word(value, kind, known()))


def _scheme(value: Any) -> str:
    table = read_conf("schemes")
    if str(value).lower() in table["unexportable"]:
        raise mistake(f"Quark cannot export and reload {value}.", "Use mxfp4, mxfp6_e2m3 or fp8.")
    gguf = read_conf("gguf")
    spellings = {name.lower(): name for name in (*table["schemes"], "nf4", *gguf["types"])}
    aliases = table["aliases"] | {alias.lower(): name.lower() for alias, name in gguf["aliases"].items()}
    return spellings[_word(value, "scheme", spellings, aliases)]


def _is_off(value: Any) -> bool:
    # YAML reads a bare `no` or `off` as False.
    return value is None or value is False or str(value).lower() in ("none", "null", "off", "no")


def _fp8_or_off(value: Any) -> str | None:
    if _is_off(value):
        return None
    if str(value).lower() not in ("fp8", "fp8_e4m3"):
        raise mistake(f"'{str(value)[:80]}' is not a format that engines read here.", "Use fp8 or null.")
    return "fp8"


def _listed(value: Any) -> Any:
    return () if value is None else [value] if isinstance(value, str) else value


OffIsNull = BeforeValidator(lambda value: None if _is_off(value) else value)
Listed = BeforeValidator(_listed)
SchemeName = Annotated[str, BeforeValidator(_scheme)]
Fp8OrOff = Annotated[str | None, BeforeValidator(_fp8_or_off)]
Names = Annotated[tuple[str, ...], Listed]
_Algorithm = Annotated[str, BeforeValidator(lambda v: _word(v, "algorithm", ALGORITHMS, ALGORITHM_ALIASES))]
Algorithms = Annotated[tuple[_Algorithm, ...], Listed, OffIsNull]
