"""Rewrites the tables in hardware.md from the data in conf/. Run it after changing that data."""

from collections import defaultdict
from pathlib import Path

from hyperquant.config import catalog
from hyperquant.planning.matrix import first_match, rule_for
from hyperquant.report.text import markdown_table

PAGE = Path(__file__).with_name("hardware.md")
MARK = "<!-- The rest of this page is written by hardware_table.py. -->\n"


def gpu_table():
    def figure(gpu, key):
        value = getattr(gpu, key)
        return "unknown" if value is None else f"{value:g}" + " †" * (key in gpu.unconfirmed)

    rows = [[g.name, g.title, g.arch, figure(g, "memory_gb"), figure(g, "bandwidth_gb_s")] for g in catalog.gpus()]
    return markdown_table(["gpu", "Name", "Architecture", "Memory (GB)", "Bandwidth (GB/s)"], rows)


def engine_table(engine):
    gpus = {gpu.arch: gpu for gpu in sorted(catalog.gpus(), key=lambda gpu: (gpu.arch[0], len(gpu.arch), gpu.arch))}
    schemes_by_row = defaultdict(list)
    for scheme in catalog.schemes():
        pairs = (
            [rule_for(engine, gpu, scheme, kind).support[0] for kind in ("dense", "experts")] for gpu in gpus.values()
        )
        schemes_by_row[tuple("/".join(dict.fromkeys(pair)).upper() for pair in pairs)].append(scheme)
    rows = [[", ".join(schemes), *row] for row, schemes in schemes_by_row.items()]
    for title, rules in (("FP8 KV cache", engine.kv_cache), ("FP8 attention", engine.attention)):
        rows.append([title, *(first_match(rules, gpu).support[0].upper() for gpu in gpus.values())])
    return markdown_table(["Scheme", *gpus], rows)


def page():
    parts = ["## GPUs", gpu_table(), "† Second-hand: not confirmed on a page of the maker's."]
    for engine in map(catalog.engine, ("vllm", "sglang", "transformers")):
        parts += [f"## {engine.title} {engine.version}", engine_table(engine)]
    llamacpp = catalog.engine("llamacpp")
    parts += [
        f"## {llamacpp.title} {llamacpp.version}",
        "It loads GGUF files only, so every Quark scheme is unsupported. See [GGUF, NF4 and ONNX](formats.md).",
    ]
    return PAGE.read_text().partition(MARK)[0] + MARK + "".join(f"\n{part.rstrip()}\n" for part in parts)


if __name__ == "__main__":
    PAGE.write_text(page())
