"""Which scheme a `quantization_config` gives to which layers, in a recipe's patterns and from the config alone."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from hyperquant.config.catalog import name_of
from hyperquant.core.conf import read_conf
from hyperquant.model import names
from hyperquant.model.expansion import compressed_groups, quark
from hyperquant.model.expansion.compressed_groups import Group

EVERY_LAYER = "*"
_ONE_CHOICE = re.compile(r"\((\d+)\)")
_LAST_NUMBER = re.compile(r"(.*\\\.)(\d+)(\\\..*)")


class NoEqual(Exception):
    """Something that is declared has no equal in hyperquant. The message names it."""


class Declared(NamedTuple):
    schemes: dict[str, str]
    """By pattern. The last one that matches a layer wins."""
    excluded: list[str]


def declared_layers(config: dict[str, Any]) -> Declared:
    """Reads the `quantization_config` of any release. Raises NoEqual, or ValueError if it is malformed."""
    method = str(config.get("quant_method")).lower()
    if method == "compressed-tensors":
        return of_groups(config.get("config_groups") or {}, config.get("ignore") or [])
    if method == "quark":
        return of_quark(config)

    settings = config.get("quantization") or config
    kind = str(settings.get("quant_algo") or method).lower()
    if settings.get("weight_block_size") and kind == "fp8":
        kind = "fp8_block"
    if "bits" in settings:
        kind = f"int{settings['bits']}_wo_{settings.get('group_size')}"
    schemes = read_conf("other_tools")["releases"].get(kind)
    if schemes is None:
        raise NoEqual(f"the quantization method {kind}")
    listed: list[str] = []
    for key in ("modules_to_not_convert", "ignored_layers", "exclude_modules", "ignore"):
        listed += settings.get(key) or ()
    return Declared(dict(schemes), [name if "." in name else f"*{name}" for name in listed])


def of_groups(groups: dict[str, Any], ignore: list[str]) -> Declared:
    """Reads compressed-tensors' `config_groups`, each of which is a mapping or, in a recipe, a preset's targets."""
    by_target: dict[str, str] = {}
    for name, fields in groups.items():
        if not isinstance(fields, list):
            by_target |= dict.fromkeys(Group.model_validate(fields).targets, _scheme_of_group(name, fields))
        elif preset := read_conf("other_tools")["presets"].get(name.upper()):
            by_target |= dict.fromkeys(fields, preset)
        else:
            raise NoEqual(f"the scheme {name}")
    for target in (*by_target.keys() - {"Linear"}, *ignore):
        if target.isidentifier() and target[0].isupper():
            raise NoEqual(f"the choice of layers by their class {target}")

    # There a name wins over a regular expression, and that over the class. Of two expressions, the first in order wins.
    schemes = {EVERY_LAYER: by_target.pop("Linear")} if "Linear" in by_target else {}
    schemes |= {target: by_target[target] for target in sorted(by_target, reverse=True) if target.startswith("re:")}
    for scheme in dict.fromkeys(by_target.values()):
        named = [target for target in by_target if by_target[target] == scheme and not target.startswith("re:")]
        schemes |= dict.fromkeys(_as_expressions(map(re.escape, named)), scheme)
    expressions = [entry for entry in ignore if entry.startswith("re:")]
    return Declared(schemes, expressions + _as_expressions(map(re.escape, _in_language_model(ignore))))


def of_quark(config: dict[str, Any]) -> Declared:
    """Reads Quark's config, where a layer's own name wins, and else the first pattern that matches."""
    if config.get("layer_type_quant_config"):
        raise NoEqual("layer_type_quant_config, which chooses layers by their class")
    configs = quark.LayerConfigs(config)
    schemes = {}
    if configs.global_config.get("weight"):
        schemes[EVERY_LAYER] = _scheme_of_quark("global_quant_config", configs.global_config)
    named = defaultdict(list)
    for pattern, layer_config in reversed(configs.overrides.items()):
        scheme = _scheme_of_quark(pattern, layer_config)
        if "*" in pattern or "?" in pattern:
            schemes[f"re:{_escaped(pattern)}$"] = scheme
        else:
            named[scheme].append(_escaped(pattern))
    for scheme, layers in named.items():
        schemes |= dict.fromkeys(_as_expressions(layers), scheme)
    excluded = config.get("exclude") or []
    if expressions := [entry for entry in excluded if entry.startswith("re:")]:
        raise NoEqual(f"{expressions[0]} in a config of Quark's, which only some engines read as an expression")
    return Declared(schemes, _as_expressions(map(_escaped, _in_language_model(excluded))))


def _scheme_of_group(name: str, fields: dict[str, Any]) -> str:
    group = Group.model_validate(fields)
    if fields.get("output_activations"):
        raise NoEqual(f"the output_activations of {name}")
    if group.weights and group.weights.is_reordered:
        raise NoEqual(f"actorder: {group.weights.actorder}, in {name}")
    scheme = name_of(compressed_groups.rounding_of(group))
    if scheme is None:
        inputs = group.input_activations or "16 bits"
        raise NoEqual(f"the scheme of {name} (weights: {group.weights}; activations: {inputs})")
    return scheme


def _scheme_of_quark(name: str, layer_config: dict[str, Any]) -> str:
    scheme = name_of(quark.scheme_of(layer_config))
    for stage in quark.stages(layer_config["weight"]):
        if stage.get("symmetric") is False and stage["dtype"].startswith("int"):
            raise NoEqual(f"the asymmetric {stage['dtype']} weights of {name}")
    if scheme is None or layer_config.get("bias") or not quark.rounds_as_its_scheme(layer_config):
        raise NoEqual(f"the scheme of {name}")
    return scheme


def _in_language_model(entries: list[str]) -> list[str]:
    """The names among the entries, without those of a tower's layers, which no recipe quantizes anyway."""
    return [entry for entry in entries if not entry.startswith("re:") and not names.pattern("tower").search(entry)]


def _escaped(pattern: str) -> str:
    """The regular expression for one of Quark's patterns."""
    if "[" in pattern:
        raise NoEqual(f"the set of characters in the pattern {pattern}")
    return re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")


def _as_expressions(escaped_names: Iterable[str]) -> list[str]:
    """Patterns that mean exactly these modules. Names that differ only in their numbers share one."""
    expressions = list(escaped_names)
    for _number in ("of the expert", "of the block"):
        numbers = defaultdict(list)
        for expression in expressions:
            parts = _LAST_NUMBER.fullmatch(expression)
            before, number, after = parts.groups() if parts else (expression, "", "")
            numbers[before, after].append(number)
        expressions = [
            f"{before}({'|'.join(found)}){after}" if after else before for (before, after), found in numbers.items()
        ]
    return ["re:" + _ONE_CHOICE.sub(r"\1", expression) + "$" for expression in expressions]
