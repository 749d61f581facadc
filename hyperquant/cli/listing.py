"""hyperquant list"""

from hyperquant.cli.arguments import parser_for
from hyperquant.config import catalog, recipes
from hyperquant.core.console import console
from hyperquant.core.locations import SHIPPED_RECIPES
from hyperquant.planning.matrix import rule_for
from hyperquant.report.families import ENGINE_GAP_COLUMNS, FAMILY_COLUMNS, HOW_CHECKED, engine_gap_rows, family_rows
from hyperquant.report.text import table


def main(words: list[str]) -> int:
    """Prints the recipes and the GPUs, or the model families, and returns the exit code."""
    parser = parser_for("list", "Show the recipes and the GPUs, or the model families.", with_json=False)
    parser.add_argument("what", nargs="?", choices=["models"], help="show the model families")
    arguments = parser.parse_args(words)
    out = console()
    if arguments.what == "models":
        out.print(table(FAMILY_COLUMNS, family_rows()), soft_wrap=False)
        out.print()
        out.print(table(ENGINE_GAP_COLUMNS, engine_gap_rows()), soft_wrap=False)
        out.print()
        out.print(
            f"{HOW_CHECKED} docs/families.md says what is left out of smoothing and rotation, and why.", soft_wrap=False
        )
        return 0
    out.print(table(["recipe", "scheme", "description"], _recipe_rows()), soft_wrap=False)
    out.print()
    out.print(table(["gpu", "", "arch", "memory", "native in vLLM"], _gpu_rows()), soft_wrap=False)
    return 0


def _recipe_rows() -> list[list[object]]:
    rows: list[list[object]] = []
    for name, path in sorted(recipes.available().items()):
        data, problems = recipes.load(name)
        label = name
        if path.parent != SHIPPED_RECIPES.resolve():
            label += " (yours)"
        scheme = data.get("scheme") or ""
        if not scheme and "goal" in data:
            scheme = "searched"
        description = data.get("description", "")
        if problems:
            description = problems[0]
        rows.append([label, scheme, description])
    return rows


def _gpu_rows() -> list[list[object]]:
    vllm = catalog.engine("vllm")
    rows: list[list[object]] = []
    for gpu in catalog.gpus():
        memory = ""
        if gpu.memory_gb:
            memory = f"{gpu.memory_gb:g} GB"
        native = []
        for scheme in catalog.schemes():
            if rule_for(vllm, gpu, scheme).support == "native":
                native.append(scheme)
        rows.append([gpu.name, gpu.title, gpu.arch, memory, ", ".join(native)])
    return rows
