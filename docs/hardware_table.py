"""Rewrites the tables in hardware.md from the data in conf/. Run it after changing that data."""

from collections import defaultdict
from pathlib import Path

from hyperquant.config import catalog
from hyperquant.planning.matrix import first_match, rule_for
from hyperquant.report.text import markdown_table

PAGE = Path(__file__).with_name("hardware.md")
MARK = "<!-- The rest of this page is written by hardware_table.py. -->\n"


def figure(gpu, key):
    """Returns one of a GPU's figures as text, with a dagger if it is unconfirmed."""
    value = getattr(gpu, key)
    if value is None:
        return "unknown"
    if key in gpu.unconfirmed:
        return f"{value:g} †"
    return f"{value:g}"


def gpu_table():
    """Returns a Markdown table of every GPU."""
    rows = []
    for gpu in catalog.gpus():
        rows.append([gpu.name, gpu.title, gpu.arch, figure(gpu, "memory_gb"), figure(gpu, "bandwidth_gb_s")])
    return markdown_table(["gpu", "Name", "Architecture", "Memory (GB)", "Bandwidth (GB/s)"], rows)


def architecture_order(gpu):
    """Returns a sort key that groups GPUs by maker and puts shorter architecture numbers first."""
    return gpu.arch[0], len(gpu.arch), gpu.arch


def letter(rule):
    """Returns the initial of a rule's level of support, such as N for native."""
    return rule.support[0].upper()


def support_cell(engine, gpu, scheme):
    """Returns one letter, or two where dense layers and experts differ."""
    dense = letter(rule_for(engine, gpu, scheme, "dense"))
    experts = letter(rule_for(engine, gpu, scheme, "experts"))
    if dense == experts:
        return dense
    return f"{dense}/{experts}"


def engine_table(engine, schemes):
    """Returns a Markdown table of the engine's support for each scheme on each architecture."""
    gpu_by_architecture = {}
    for gpu in sorted(catalog.gpus(), key=architecture_order):
        gpu_by_architecture[gpu.arch] = gpu
    gpus = list(gpu_by_architecture.values())

    # Schemes with the same support everywhere share a row.
    schemes_by_cells = defaultdict(list)
    for scheme in schemes:
        cells = tuple(support_cell(engine, gpu, scheme) for gpu in gpus)
        schemes_by_cells[cells].append(scheme)
    rows = []
    for cells, alike in schemes_by_cells.items():
        rows.append([", ".join(alike), *cells])

    features = {
        "FP8 KV cache": engine.kv_cache,
        "FP8 attention": engine.attention,
        "Online rotation": engine.online_rotation,
    }
    for title, rules in features.items():
        row = [title]
        for gpu in gpus:
            row.append(letter(first_match(rules, gpu)))
        rows.append(row)
    return markdown_table(["Scheme", *gpu_by_architecture], rows)


def page():
    """Returns the whole of hardware.md: its introduction as it stands, and fresh tables."""
    parts = ["## GPUs", gpu_table(), "† Second-hand: not confirmed on a page of the maker's."]
    for name in ("vllm", "sglang", "transformers"):
        engine = catalog.engine(name)
        parts += [f"## {engine.title} {engine.version}", engine_table(engine, catalog.schemes())]
        for entry in catalog.formats().values():
            if entry.own_rules and name in entry.engines:
                table = engine_table(catalog.loader(name, entry.name), entry.schemes)
                parts += [f"### {entry.title} in {engine.title}", table]
    llamacpp = catalog.engine("llamacpp")
    parts += [
        f"## {llamacpp.title} {llamacpp.version}",
        "It loads GGUF files only, so every Quark scheme is unsupported. See [GGUF, NF4 and ONNX](formats.md).",
    ]

    introduction = PAGE.read_text().partition(MARK)[0]
    text = introduction + MARK
    for part in parts:
        text += f"\n{part.rstrip()}\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
