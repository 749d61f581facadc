"""Turns KEY=VALUE words into Hydra overrides, so that paths and sentences need no Hydra quoting."""

import re
from collections.abc import Sequence
from itertools import islice

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, ValueType
from hydra.errors import HydraException

from hyperquant.core.errors import Problem

_TEXT_KEYS = {
    "model",
    "quantize",
    "output_dir",
    "task_dir",
    "source_url",
    "export_url",
    "engine_path",
    "llamacpp_dir",
    "bench.generator_path",
    "bench.tokenizer",
    "recipe.evaluation.perplexity",
    "recipe.description",
    "recipe.model",
    "recipe.revision",
    "recipe.calibration.dataset",
    "recipe.calibration.column",
    "recipe.evaluation.text",
    "recipe.evaluation.column",
}
_KEY_VALUE = re.compile(r"\+{0,2}([\w.*/-]+)=(.*)", re.DOTALL)


def split(arguments: Sequence[str]) -> tuple[dict[str, str], list[Problem]]:
    """Each key's value as it was typed. The last one given wins."""
    values: dict[str, str] = {}
    problems = []
    for argument in arguments:
        if not (match := _KEY_VALUE.fullmatch(argument)):
            problems.append(Problem(argument[:80], "This is not KEY=VALUE.", "See `hyperquant --help`."))
        elif "${" in argument:
            problems.append(Problem(match[1], "${…} is not expanded here.", "Let your shell fill it in."))
        else:
            values[match[1]] = match[2]
    return values, problems


def unquote(value: str) -> str:
    """Text as the user means it, whether or not they put it in Hydra's quotes."""
    return value[1:-1] if re.fullmatch(r"'[^']*'|\"[^\"]*\"", value) else value


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def choices(key: str, value: str, most: int) -> list[str]:
    """The values that a sweep's word stands for, each as it would be typed alone."""
    if key in ("quantize", "recipe.description") and not value.startswith(("'", '"')):
        return [value]
    try:
        parsed = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        # Hydra's grammar has no ~, = or accents outside quotes.
        return value.split(",") if key in {*_TEXT_KEYS, "recipe"} else [value]
    if not parsed.is_discrete_sweep() or parsed.value_type == ValueType.GLOB_CHOICE_SWEEP:
        return [value]
    return list(islice(parsed.sweep_string_iterator(), most))


def for_hydra(values: dict[str, str]) -> tuple[list[str], list[Problem]]:
    """Overrides that may add a key: the schema then names all unknown keys at once, where Hydra stops at one."""
    overrides, problems = [], []
    parser = OverridesParser.create()
    for key, value in values.items():
        if key in _TEXT_KEYS and value != "null":
            value = quoted(unquote(value))
        try:
            is_sweep = parser.parse_override(f"++{key}={value}").is_sweep_override()
        except HydraException:
            fix = "Write a list as [a,b], a mapping as {a:b}, and put other text in single quotes."
            problems.append(Problem(key, f"Hydra cannot read the value {value[:80]}.", fix))
            continue
        if is_sweep:
            fix = f"For a list, write [{value[:80]}]; for a sweep, add -m."
            problems.append(Problem(key, f"{value[:80]} is several values.", fix))
        else:
            overrides.append(f"++{key}={value}")
    return overrides, problems
