"""Turns KEY=VALUE words into Hydra overrides, so that paths and sentences need no Hydra quoting."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, ValueType
from hydra.errors import HydraException

from hyperquant.config import catalog
from hyperquant.config.digests import PATH_KEYS
from hyperquant.core.errors import Problem, shorten

CONFIG_DIR = "--config-dir"
"""The flag travels among the overrides as one word, --config-dir=DIR, and so reaches a sweep's jobs."""

TEXT_KEYS = {
    *(key.override for key in PATH_KEYS),
    "quantize",
    "output_dir",
    "task_dir",
    "source_url",
    "export_url",
    "engine_path",
    "llamacpp_dir",
    "bench.generator_path",
    "bench.tokenizer",
    "recipe.description",
    "recipe.model",
    "recipe.revision",
    "recipe.base_revision",
    *(f"recipe.calibration.{key}" for key in ("subset", "split", "column")),
    *(f"recipe.evaluation.{key}" for key in ("subset", "split", "column")),
}
_ONLY_CITATIONS = ("sources", "unconfirmed")
_KEY_VALUE = re.compile(r"\+{0,2}(?P<key>[\w.*/-]+)=(?P<value>.*)", re.DOTALL)
_DELETION = re.compile(r"(?P<key>~[\w*][\w.*/:-]*)(=(?P<value>.*))?", re.DOTALL)
# In {first:2: fp8} and {re:.*gate$: fp8}, Hydra would end the key at the first colon.
_COLON_IN_A_KEY = re.compile(r"\b(first|last)(?=:\d+\s*:)|(?<=[{, ])re(?=:)", re.IGNORECASE)
_IN_QUOTES = re.compile(r"'[^']*'|\"[^\"]*\"")


def split(arguments: Sequence[str]) -> tuple[dict[str, str], list[Problem]]:
    """Return each key's value as it was typed, and a problem for each wrong word. A key's last value wins.

    A deletion's key keeps its ~, and its value is empty unless one was typed.
    """
    values: dict[str, str] = {}
    problems = []
    for argument in arguments:
        match = _KEY_VALUE.fullmatch(argument) or _DELETION.fullmatch(argument)
        if not match:
            fix = 'Each setting is one word, in quotes if it has spaces: gpu=mi300x model=ID quantize="fp8, gptq".'
            problems.append(Problem(shorten(argument), "This is not KEY=VALUE.", fix))
            continue
        key = match["key"]
        value = match["value"] or ""
        if "${" in argument:
            problems.append(Problem(key, "${…} is not expanded here.", "Let your shell fill it in."))
            continue
        # Some keys, such as recipe and output_dir, are read before Hydra could delete them.
        if key.startswith("~") and "." not in key and value in ("", values.get(key[1:])):
            values.pop(key[1:], None)
            value = ""
        # Hydra applies overrides in their order, so a repeated key moves to the end.
        values.pop(key, None)
        values[key] = value
    return values, problems


def unquote(value: str) -> str:
    """Return text as the user means it, whether or not they put it in Hydra's quotes."""
    if _IN_QUOTES.fullmatch(value):
        return value[1:-1]
    return value


def quoted(text: str) -> str:
    """Return text in Hydra's quotes, so that Hydra reads it as one string."""
    return QuotedString(text, Quote.single).with_quotes()


def as_text(text: str) -> str:
    """Return text so that Hydra reads it as that string, in quotes only if it needs them."""
    if re.fullmatch(r"[a-z]\w*", text, re.ASCII) and text.lower() not in ("null", "true", "false", "inf", "nan"):
        return text
    return quoted(text)


def parsed(override: str) -> Any:
    """Return the value that Hydra reads in one of the overrides that `for_hydra` returns."""
    return OverridesParser.create().parse_override(override).value()


def choices(key: str, value: str, most: int) -> list[str]:
    """Return the values that a sweep's word stands for, each as it would be typed alone.

    Hydra's sweeps, such as a range, are cut off after `most` values.
    """
    if key == CONFIG_DIR or key.startswith("~"):
        return [value]
    # The commas in a sentence are its own.
    if key in ("quantize", "recipe.description") and not value.startswith(("'", '"')):
        return [value]
    try:
        parsed = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        # Hydra's grammar has no ~, = or accents outside quotes.
        if key in TEXT_KEYS or key == "recipe":
            return value.split(",")
        return [value]
    if not parsed.is_discrete_sweep() or parsed.value_type == ValueType.GLOB_CHOICE_SWEEP:
        return [value]
    return list(islice(parsed.sweep_string_iterator(), most))


def for_hydra(values: dict[str, str], problems: list[Problem]) -> list[str]:
    """Return the values as Hydra overrides. Each that is unreadable or several values is added to `problems` instead.

    Each override may add its key: the schema then names all unknown keys at once, where Hydra stops at one.
    """
    overrides = []
    parser = OverridesParser.create()
    for key, value in values.items():
        override = _as_override(key, value)
        try:
            if parser.parse_override(override).is_sweep_override():
                fix = f"For a list, write [{shorten(value)}]; for a sweep, add -m."
                problems.append(Problem(key, f"{shorten(value)} is several values.", fix))
            else:
                overrides.append(override)
        except HydraException:
            if override == key:
                problems.append(Problem(key[1:], "There is no such entry to delete.", "--cfg job shows what there is."))
            else:
                fix = "Write a list as [a,b], a mapping as {a:b}, and put other text in single quotes."
                problems.append(Problem(key, f"Hydra cannot read the value {shorten(value)}.", fix))
    return overrides


def _as_override(key: str, value: str) -> str:
    if key.startswith("~") and not value:
        return key
    if key.removeprefix("~") in TEXT_KEYS and value != "null":
        value = quoted(unquote(value))
    elif key == "recipe.layers":
        value = _COLON_IN_A_KEY.sub(r"\g<0>\\", value)
    # A group, such as hydra/launcher, takes no ++.
    if key.startswith(("~", "hydra/")):
        return f"{key}={value}"
    return f"++{key}={value}"


def for_gpu(name: str, profile: Mapping[str, Any] | None) -> list[str]:
    """Return overrides that choose this GPU with no --config-dir: the closest shipped profile, and what differs.

    `profile` is what `gpu_profiles.unless_shipped` returned for it.
    """
    if profile is None:
        return [] if name == catalog.ANY_GPU.name else [f"gpu={name}"]
    shipped = [gpu.model_dump(mode="json") for gpu in catalog.gpus()]
    closest = min(shipped, key=lambda keys: len(_differences(keys, profile)))
    return [f"gpu={closest['name']}", *_differences(closest, profile)]


def _differences(shipped: dict[str, Any], profile: Mapping[str, Any]) -> list[str]:
    words = []
    for key, usual in shipped.items():
        value = profile.get(key, usual)
        if value == usual or key in _ONLY_CITATIONS:
            continue
        if isinstance(value, str):
            words.append(f"gpu.{key}={as_text(value)}")
        else:
            words.append(f"gpu.{key}={json.dumps(value, separators=(',', ':'))}")
    return words


def for_patterns(key: str, patterns: Iterable[str]) -> str:
    """Return the override that sets one of a recipe's lists of patterns."""
    items = []
    for pattern in patterns:
        if re.fullmatch(r"[A-Za-z*][\w*]*(\.[\w*]+)*", pattern):
            items.append(pattern)
        else:
            items.append(QuotedString(pattern, Quote.double).with_quotes())
    return f"recipe.{key}=[{', '.join(items)}]"


def for_layers(schemes: Mapping[str, str]) -> str:
    """Return the override that adds these patterns to a recipe's `layers`. A mapping's keys take no quotes."""
    entries = [re.sub(r"[\[\](){}:=,]", r"\\\g<0>", pattern) + f": {scheme}" for pattern, scheme in schemes.items()]
    return f"recipe.layers={{{', '.join(entries)}}}"
