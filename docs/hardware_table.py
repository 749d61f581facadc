"""Rewrites the tables in hardware.md from the data in conf/. Run it after changing that data."""

import textwrap
from collections import defaultdict
from pathlib import Path

from hyperquant.config import catalog
from hyperquant.planning.matrix import first_match, rule_for
from hyperquant.report.text import markdown_table

PAGE = Path(__file__).with_name("hardware.md")
MARK = "<!-- The rest of this page is written by hardware_table.py. -->\n"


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


def gpus_by_architecture():
    """Returns the profiles of each GPU architecture. The CPU has no column."""
    gpus = defaultdict(list)
    for gpu in sorted(catalog.gpus(), key=architecture_order):
        if gpu.platform != "cpu":
            gpus[gpu.arch].append(gpu)
    return gpus


def engine_table(engine, schemes):
    """Returns a Markdown table of the engine's support for each scheme on each architecture."""
    architectures = gpus_by_architecture()
    gpus = [alike[0] for alike in architectures.values()]

    # Schemes with the same support everywhere share a row.
    schemes_by_cells = defaultdict(list)
    for scheme in schemes:
        cells = tuple(support_cell(engine, gpu, scheme) for gpu in gpus)
        schemes_by_cells[cells].append(scheme)
    rows = [[", ".join(alike), *cells] for cells, alike in schemes_by_cells.items()]

    features = {
        "FP8 KV cache": engine.kv_cache,
        "FP8 attention": engine.attention,
        "Online rotation": engine.online_rotation,
    }
    for title, rules in features.items():
        rows.append([title, *(letter(first_match(rules, gpu)) for gpu in gpus)])
    supported = [row for row in rows if set(row[1:]) != {"U"}]
    return markdown_table(["Scheme", *architectures], supported)


def legend():
    """Returns a sentence that names the GPUs of each column."""
    columns = []
    for architecture, gpus in gpus_by_architecture().items():
        names = ", ".join(gpu.name for gpu in gpus)
        columns.append(f"{architecture} ({names})")
    return textwrap.fill(f"The columns are the architectures {', '.join(columns)}.", 120)


def page():
    """Returns the whole of hardware.md: its introduction as it stands, and fresh tables."""
    parts = [legend()]
    for name in ("vllm", "sglang"):
        engine = catalog.engine(name)
        title = f"{engine.title} {engine.version}"
        parts += [f"### {title}, from a Quark checkpoint", engine_table(engine, catalog.schemes())]
        for entry in catalog.formats().values():
            if entry.own_rules and name in entry.engines:
                table = engine_table(catalog.loader(name, entry.name), entry.schemes)
                parts += [f"### {title}, from {entry.title}", table]

    text = PAGE.read_text().partition(MARK)[0] + MARK
    for part in parts:
        text += f"\n{part.rstrip()}\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
