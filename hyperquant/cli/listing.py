"""hyperquant list [recipes|gpus|models] [--json] [--config-dir DIR]"""

from pathlib import Path
from typing import Any

from hyperquant.cli.arguments import parser_for
from hyperquant.cli.json_output import print_json
from hyperquant.config import catalog, gpu_profiles, recipes
from hyperquant.core.console import console
from hyperquant.core.errors import RequestError
from hyperquant.core.locations import SHIPPED_RECIPES
from hyperquant.planning.matrix import rule_for
from hyperquant.report import families
from hyperquant.report.text import table

_Entry = dict[str, Any]
_FAMILY_KEYS = {
    "title",
    "model_types",
    "not_smoothed",
    "no_rotation",
    "no_rotation_with",
    "checked_on",
    "checked_in_vllm",
}


def main(words: list[str]) -> int:
    """Prints the recipes and the GPUs, or the model families, and returns the exit code."""
    parser = parser_for("list", "Show the recipes and the GPUs, or the model families.")
    choices = ["recipes", "gpus", "models"]
    parser.add_argument("what", nargs="?", type=str.lower, choices=choices, help="show only these")
    parser.add_config_dir()
    arguments = parser.parse_args(words)
    config_dir = gpu_profiles.config_folder(arguments.config_dir)

    listed: dict[str, list[_Entry]] = {}
    if arguments.what in (None, "recipes"):
        listed["recipes"] = [_recipe(*each, config_dir) for each in sorted(recipes.available(config_dir).items())]
    if arguments.what in (None, "gpus"):
        listed["gpus"] = [_gpu(name, config_dir) for name in gpu_profiles.names(config_dir)]
    if arguments.what == "models":
        listed["models"] = [family.model_dump(mode="json", include=_FAMILY_KEYS) for family in families.by_title()]
    if arguments.json:
        print_json(listed)
    else:
        _show(listed)
    return 0


def _show(listed: dict[str, list[_Entry]]) -> None:
    out = console()
    if "recipes" in listed:
        recipe_rows = [_recipe_row(entry) for entry in listed["recipes"]]
        out.print(table(["recipe", "scheme", "description"], recipe_rows), soft_wrap=False)
    if len(listed) > 1:
        out.print()
    if "gpus" in listed:
        gpu_rows = [_gpu_row(entry) for entry in listed["gpus"]]
        out.print(table(["gpu", "", "arch", "memory", "native in vLLM"], gpu_rows), soft_wrap=False)
    if "models" in listed:
        out.print(table(families.FAMILY_COLUMNS, families.family_rows()), soft_wrap=False)
        out.print()
        out.print(table(families.ENGINE_GAP_COLUMNS, families.engine_gap_rows()), soft_wrap=False)
        out.print()
        note = f"{families.HOW_CHECKED} Each file in conf/families says what smoothing and rotation omit, and why."
        out.print(note, soft_wrap=False)


def _recipe(name: str, path: Path, config_dir: Path | None) -> _Entry:
    data, problems = recipes.load(name, config_dir)
    return {
        "name": name,
        "shipped": path.parent == SHIPPED_RECIPES.resolve(),
        "path": path,
        "scheme": data.get("scheme"),
        "has_goal": "goal" in data,
        "description": str(data.get("description") or ""),
        "error": "\n".join(map(str, problems)) or None,
    }


def _gpu(name: str, config_dir: Path | None) -> _Entry:
    entry: _Entry = {"name": name, "shipped": name not in gpu_profiles.own_files(config_dir), "error": None}
    try:
        gpu = gpu_profiles.load(name, config_dir)
    except RequestError as error:
        return entry | {"error": str(error)}
    vllm = catalog.engine("vllm")
    native = [scheme for scheme in catalog.schemes() if rule_for(vllm, gpu, scheme).support == "native"]
    return entry | gpu.model_dump(mode="json") | {"native_in_vllm": native}


def _recipe_row(entry: _Entry) -> list[object]:
    scheme = entry["scheme"] or ""
    if not scheme and entry["has_goal"]:
        scheme = "searched"
    return [_label(entry), scheme, entry["error"] or entry["description"]]


def _gpu_row(entry: _Entry) -> list[object]:
    if entry["error"]:
        return [_label(entry), "", "", "", entry["error"]]
    memory = ""
    if entry["memory_gb"]:
        memory = f"{entry['memory_gb']:g} GB"
    return [_label(entry), entry["title"], entry["arch"], memory, ", ".join(entry["native_in_vllm"])]


def _label(entry: _Entry) -> str:
    if entry["shipped"]:
        return str(entry["name"])
    return f"{entry['name']} (yours)"
