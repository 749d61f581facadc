"""hyperquant list"""

from hyperquant.cli.arguments import parser_for
from hyperquant.config import catalog, recipes
from hyperquant.core.console import console
from hyperquant.core.locations import SHIPPED_RECIPES
from hyperquant.planning.matrix import rule_for
from hyperquant.report.text import table


def main(words: list[str]) -> int:
    parser_for("list", "Show the recipes and the GPUs.", with_json=False).parse_args(words)
    rows: list[list[object]] = []
    for name, path in sorted(recipes.available().items()):
        data, problems = recipes.load(name)
        label = name if path.parent == SHIPPED_RECIPES.resolve() else f"{name} (yours)"
        rows.append(
            [
                label,
                data.get("scheme") or "searched" * ("goal" in data),
                problems[0] if problems else data.get("description", ""),
            ]
        )
    out = console()
    out.print(table(["recipe", "scheme", "description"], rows), soft_wrap=False)

    vllm, rows = catalog.engine("vllm"), []
    for gpu in catalog.gpus():
        native = [name for name in catalog.schemes() if rule_for(vllm, gpu, name).support == "native"]
        rows.append(
            [
                gpu.name,
                gpu.title,
                gpu.arch,
                f"{gpu.memory_gb:g} GB" if gpu.memory_gb else "",
                ", ".join(native),
            ]
        )
    out.print()
    out.print(table(["gpu", "", "arch", "memory", "native in vLLM"], rows), soft_wrap=False)
    return 0
