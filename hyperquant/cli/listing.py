"""hyperquant list [recipes|gpus|models] [--json] [--config-dir DIR]"""

from pathlib import Path
from typing import Any

from hyperquant.cli.arguments import parser_for, print_json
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
    parser.add_argument(
        "what", nargs="?", type=str.lower, choices=["recipes", "gpus", "models"], help="show only these"
    )
    parser.add_config_dir()
    arguments = parser.parse_args(words)
    config_dir = gpu_profiles.config_folder(arguments.config_dir)
    if arguments.what == "models" and arguments.json:
        print_json({"models": _families()})
    elif arguments.what == "models":
        _show_families()
    elif arguments.json:
        print_json(_listed(arguments.what, config_dir))
    else:
        _show(_listed(arguments.what, config_dir))
    return 0


def _listed(what: str | None, config_dir: Path | None) -> dict[str, list[_Entry]]:
    listed = {}
    if what != "gpus":
        listed["recipes"] = _recipes(config_dir)
    if what != "recipes":
        listed["gpus"] = _gpus(config_dir)
    return listed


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


def _recipes(config_dir: Path | None) -> list[_Entry]:
    entries = []
    for name, path in sorted(recipes.available(config_dir).items()):
        data, problems = recipes.load(name, config_dir)
        entries.append(
            {
                "name": name,
                "shipped": path.parent == SHIPPED_RECIPES.resolve(),
                "path": path,
                "scheme": data.get("scheme"),
                "has_goal": "goal" in data,
                "description": str(data.get("description") or ""),
                "error": "\n".join(map(str, problems)) or None,
            }
        )
    return entries


def _gpus(config_dir: Path | None) -> list[_Entry]:
    vllm = catalog.engine("vllm")
    own_files = gpu_profiles.own_files(config_dir)
    entries = []
    for name in gpu_profiles.names(config_dir):
        entry: _Entry = {"name": name, "shipped": name not in own_files, "error": None}
        try:
            gpu = gpu_profiles.load(name, config_dir)
        except RequestError as error:
            entries.append(entry | {"error": str(error)})
            continue
        native = []
        for scheme in catalog.schemes():
            if rule_for(vllm, gpu, scheme).support == "native":
                native.append(scheme)
        entries.append(entry | gpu.model_dump(mode="json") | {"native_in_vllm": native})
    return entries


def _families() -> list[_Entry]:
    entries = []
    for family in families.by_title():
        entries.append(family.model_dump(mode="json", include=_FAMILY_KEYS))
    return entries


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


def _show_families() -> None:
    out = console()
    out.print(table(families.FAMILY_COLUMNS, families.family_rows()), soft_wrap=False)
    out.print()
    out.print(table(families.ENGINE_GAP_COLUMNS, families.engine_gap_rows()), soft_wrap=False)
    out.print()
    note = f"{families.HOW_CHECKED} docs/families.md says what is left out of smoothing and rotation, and why."
    out.print(note, soft_wrap=False)
