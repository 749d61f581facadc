"""Turns an llm-compressor recipe, or the config of a checkpoint that it or Quark made, into one of our recipes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from hyperquant.config import recipes
from hyperquant.config.plain_yaml import read_mapping
from hyperquant.config.schema import Recipe
from hyperquant.config.validation import without_mistakes
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError, first_line
from hyperquant.model.expansion.compressed_groups import Arguments, cache_arguments
from hyperquant.model.expansion.declared import EVERY_LAYER, Declared, NoEqual, of_groups, of_quark
from hyperquant.model.expansion.quark import stages
from hyperquant.model.files import CONFIG
from hyperquant.model.folder import read_json
from hyperquant.model.names import usual_module
from hyperquant.planning.algorithms import check_combination
from hyperquant.planning.patterns import expression_of

_EXPECTED = f"Name a recipe of llm-compressor's in YAML, or the {CONFIG} of a checkpoint that it or Quark made."


@dataclass
class _Findings:
    """What has been read so far: a recipe's keys, the notes for its comment, and all that has no equal here."""

    keys: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    without_equal: list[str] = field(default_factory=list)


def imported_recipe(path: Path) -> str:
    """Returns the text of the recipe that does what this file describes. A folder stands for its config.json.

    The file is read as data. Raises RequestError with each thing in it that has no equal in hyperquant.
    """
    path = path / CONFIG if path.is_dir() else path
    if not path.is_file() or path.suffix.lower() == ".py":
        message = "It is a program." if path.is_file() else "There is no such file."
        raise RequestError(Problem(str(path), message, _EXPECTED))
    data = read_json(path) if path.suffix.lower() == ".json" else read_mapping(path, str(path))
    found = _Findings()
    try:
        _read(data, found, str(path))
    except NoEqual as error:
        found.without_equal.append(str(error))
    except (AttributeError, LookupError, StopIteration, TypeError, ValueError) as error:
        message = f"It is not laid out as its tool writes it ({first_line(error)})."
        raise RequestError(Problem(str(path), message, _EXPECTED)) from error
    if found.without_equal:
        fix = "Change or remove it, and import the file again. docs/moving-over.md lists what has an equal."
        lacking = dict.fromkeys(found.without_equal)
        raise RequestError(*(Problem(str(path), f"hyperquant has no equal of {what}.", fix) for what in lacking))
    keys, problems = without_mistakes(Recipe, found.keys, str(path))
    if problems := problems or list(check_combination(Recipe(**keys))):
        raise RequestError(*problems)

    if "algorithm" in keys:
        found.keys["calibration"] = recipes.shipped("int4_gptq")["calibration"]
        found.notes.append("The file names no calibration text. To use your own, set calibration.dataset.")
    found.notes.append("Routers and vision towers stay as they are. `hyperquant plan` lists each layer's scheme.")
    return "".join(f"# {note}\n" for note in found.notes) + yaml.safe_dump(found.keys, sort_keys=False, width=120)


def _read(data: dict[str, Any], found: _Findings, where: str) -> None:
    config = data.get("quantization_config") or (data.get("text_config") or {}).get("quantization_config") or data
    method = config.get("quant_method")
    if method == "quark":
        _read_quark(config, found)
    elif method == "compressed-tensors":
        found.without_equal += [key for key in ("sparsity_config", "transform_config") if config.get(key)]
        found.notes.append("A config does not say which algorithms made the checkpoint. Its recipe.yaml does.")
        keys = ("config_groups", "ignore", "kv_cache_scheme")
        _read_modifiers([("QuantizationModifier", {key: config.get(key) for key in keys})], found)
    elif method:
        raise NoEqual(f"the quant_method {method}")
    elif modifiers := list(_modifiers_in(data)):
        _read_modifiers(modifiers, found)
    else:
        raise RequestError(Problem(where, "It has neither a stage of modifiers nor a quantization_config.", _EXPECTED))


def _modifiers_in(recipe: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for stage in (stage for key, stage in recipe.items() if "_stage" in key):
        for kind, group in stage.items():
            if kind.endswith("_modifiers"):
                yield from ((name, settings or {}) for name, settings in group.items())


def _read_modifiers(modifiers: list[tuple[str, dict[str, Any]]], found: _Findings) -> None:
    known = read_conf("other_tools")
    algorithms = []
    quantizing: dict[str, list[Declared]] = {}
    for name, given in modifiers:
        facts = known["modifiers"].get(name)
        if facts is None:
            found.without_equal.append(name)
            continue
        algorithms += [facts["algorithm"]] if "algorithm" in facts else []
        taken = known["idle"] + (known["quantization"] if facts.get("quantizes") else [])
        stated = {key: value for key, value in given.items() if value not in (None, [], {})}
        settings = facts.get("defaults", {}) | stated
        for key, value in settings.items():
            if key in facts.get("carried", ()):
                found.keys[facts["carried"][key]] = value
            elif key in facts.get("searches", ()) and value not in facts.get("but", ()):
                why = "it steers that code's own search, and ours has its own"
                found.notes.append(f"{name}'s {key} is left out: {why}.")
            elif key not in taken and not (key == "algorithm" and value == facts["algorithm"]):
                found.without_equal.append(f"{name}'s {key}" + (f": {value}" if isinstance(value, str) else ""))
        found.without_equal += _unknown_observers(settings)
        if cache := settings.get("kv_cache_scheme"):
            found.keys["kv_cache"] = "fp8"
            if Arguments(**cache).rounding != Arguments(**cache_arguments()).rounding:
                found.without_equal.append(f"the kv_cache_scheme ({Arguments(**cache)})")
        if groups := _groups_of(settings):
            quantizing.setdefault(name, []).append(of_groups(groups, _listed(settings.get("ignore", []))))

    in_order = [declared for of_one_kind in quantizing.values() for declared in of_one_kind]
    if "GPTQModifier" in quantizing and len(quantizing) > 1:
        raise NoEqual("GPTQ on some layers alone")
    if any(set(declared.excluded) != set(in_order[0].excluded) for declared in in_order):
        raise NoEqual("modifiers that ignore different layers")
    if len(in_order) > 1 and any(EVERY_LAYER in declared.schemes for declared in in_order):
        raise NoEqual("a modifier for all Linear layers beside another that quantizes some of them")
    schemes = {pattern: scheme for declared in in_order for pattern, scheme in declared.schemes.items()}
    if schemes or not found.without_equal:
        _add_layers(Declared(schemes, in_order[0].excluded if in_order else []), algorithms, found)
    found.keys["export"] = {"format": "compressed-tensors"}


def _groups_of(settings: dict[str, Any]) -> dict[str, Any]:
    """A modifier's `config_groups`. Its `scheme` is short for them: a preset, or a mapping of presets to targets."""
    scheme = settings.get("scheme")
    if isinstance(scheme, str):
        return {scheme: _listed(settings.get("targets", "Linear"))}
    return dict(scheme or settings.get("config_groups", {}))


def _listed(value: Any) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def _unknown_observers(settings: dict[str, Any] | list[Any]) -> Iterator[str]:
    """The observers without an equal that a modifier or a config names, at any depth."""
    known = read_conf("other_tools")["observers"]
    for key, value in settings.items() if isinstance(settings, dict) else enumerate(settings):
        if str(key).endswith(("observer", "observer_cls")) and value:
            names = value.values() if isinstance(value, dict) else [value]
            yield from (f"the observer {name}" for name in names if name not in known)
        elif isinstance(value, dict | list):
            yield from _unknown_observers(value)


def _read_quark(config: dict[str, Any], found: _Findings) -> None:
    algorithms = []
    for entry in stages(config.get("algo_config")):
        facts = read_conf("other_tools")["quark_algorithms"].get(entry["name"])
        if facts is None:
            raise NoEqual(f"Quark's algorithm {entry['name']}")
        algorithms.append(facts["algorithm"])
        found.keys |= {ours: entry[theirs] for theirs, ours in facts.get("carried", {}).items()}
        found.notes.append(f"{algorithms[-1]} works on all quantized layers, whichever Quark's config lists for it.")
    found.without_equal += _unknown_observers(config)

    caches = [layer["output_tensors"] for layer in (config.get("kv_cache_quant_config") or {}).values()]
    for key, specs in (("kv_cache", caches), ("attention", stages(config.get("softmax_quant_spec")))):
        for spec in specs:
            found.keys[key] = "fp8"
            if (spec["dtype"], spec["qscheme"], spec["is_dynamic"]) != ("fp8_e4m3", "per_tensor", False):
                found.without_equal.append(f"{key} in any form but FP8 with one static scale")
    export = config.get("export") or {}
    if export.get("kv_cache_group"):
        found.keys["kv_cache"] = "fp8"
    if export.get("min_kv_scale"):
        found.keys["min_kv_scale"] = export["min_kv_scale"]
    _add_layers(of_quark(config), algorithms, found)


def _add_layers(declared: Declared, algorithms: list[str], found: _Findings) -> None:
    """Puts the keys that say what is quantized, and how, ahead of the others."""
    layers = dict(declared.schemes)
    if not layers:
        raise NoEqual("a job that quantizes no weights")

    is_target = [expression_of(pattern) for pattern in layers if pattern != EVERY_LAYER]
    is_excluded = [expression_of(pattern) for pattern in declared.excluded]
    head = usual_module("head")
    for module in (head, usual_module("embedding")):
        is_meant = (module == head and EVERY_LAYER in layers) or any(matches(module) for matches in is_target)
        if is_meant and not any(matches(module) for matches in is_excluded):
            raise NoEqual(f"a quantized {module}, which the file does not leave out")
    keys: dict[str, Any] = {"scheme": next(iter(layers.values()))}
    if layers.pop(EVERY_LAYER, None) is None:
        keys["include_layers"] = list(layers)
    if set(layers.values()) - {keys["scheme"]}:
        keys["layers"] = layers
    if excluded := [pattern for pattern in declared.excluded if pattern != f"re:{head}$"]:
        keys["exclude_layers"] = excluded
    if algorithms:
        keys["algorithm"] = list(dict.fromkeys(algorithms))
    found.keys = keys | found.keys
