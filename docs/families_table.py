"""Rewrites the tables in families.md from the files in conf/families/. Run it after changing one of them."""

from collections import defaultdict
from pathlib import Path

from hyperquant.config import catalog
from hyperquant.report.families import ENGINE_GAP_COLUMNS, FAMILY_COLUMNS, by_title, engine_gap_rows, family_rows
from hyperquant.report.text import markdown_table

PAGE = Path(__file__).with_name("families.md")
MARK = "<!-- The rest of this page is written by families_table.py. -->\n"


def smoothing_gaps(family):
    """Returns why smoothing leaves out some of the family's layers, if it does."""
    if family.not_smoothed:
        return [family.not_smoothed]
    return []


def rotation_gaps(family):
    """Returns each reason why a model of the family cannot be rotated."""
    reasons = []
    if family.no_rotation:
        reasons.append(f"{family.no_rotation[0].upper()}{family.no_rotation[1:]}.")
    for key, reason in family.no_rotation_with.items():
        reasons.append(f"If config.json sets {key}, {reason}.")
    return reasons


def unquantized_layers(family):
    """Returns the layers that the family never quantizes as one text, and then those that an engine rules out."""
    names = []
    for part in family.parts.values():
        for layer in part.never_quantized:
            names.append(f"{part.module}.{layer}".removeprefix("."))
    if names:
        return [", ".join(names), *unloadable_layers(family)]
    return unloadable_layers(family)


def unloadable_layers(family):
    """Returns a text for each engine that loads some of the family's layers only unquantized."""
    texts = []
    for name, facts in family.engines.items():
        if facts.only_unquantized:
            patterns = ", ".join(facts.only_unquantized)
            texts.append(f"{patterns}, in a format that {catalog.engine(name).title} reads")
    return texts


def grouped_table(column, texts_of):
    """Returns a Markdown table in which the families for which `texts_of` gives the same text share a row."""
    titles_by_text = defaultdict(list)
    for family in by_title():
        for text in texts_of(family):
            titles_by_text[text].append(family.title)
    rows = []
    for text, titles in titles_by_text.items():
        rows.append(["; ".join(titles), text])
    return markdown_table(["Families", column], rows)


def sglang_table():
    """Returns a Markdown table of what SGLang does with some model types, and not with others."""
    engine = catalog.engine("sglang")
    compressed = catalog.loader("sglang", "compressed_tensors")
    only_compressed = [name for name in compressed.kv_scales_in if name not in engine.kv_scales_in]
    rows = [
        [", ".join(engine.kv_scales_in), "It takes KV-cache scales in both formats."],
        [", ".join(only_compressed), "It takes KV-cache scales only in compressed-tensors."],
        [
            ", ".join(engine.through_transformers),
            "It has no class of its own, and uses transformers' code with its own layers. That loads Quark's format "
            "without KV-cache scales, and no compressed-tensors.",
        ],
    ]
    for pattern, why in engine.unloadable.items():
        rows.append([pattern, f"The plan refuses it: {why}."])
    return markdown_table(["model_type, and after a slash the language model's", "In SGLang"], rows)


def page():
    """Returns the whole of families.md: its introduction as it stands, and fresh tables."""
    parts = [
        f"## The {len(by_title())} families",
        markdown_table(FAMILY_COLUMNS, family_rows()),
        "## Where the check in vLLM stops",
        markdown_table(ENGINE_GAP_COLUMNS, engine_gap_rows()),
        "## Model types in SGLang",
        sglang_table(),
        "## Where smoothing stops",
        "Only the two kinds of balancing reach [the norm before a block's experts](algorithms.md#experts).",
        grouped_table("Reason", smoothing_gaps),
        "## Where rotation is refused",
        grouped_table("Reason", rotation_gaps),
        "## Layers that are never quantized",
        grouped_table("Layers", unquantized_layers),
    ]
    text = PAGE.read_text().partition(MARK)[0] + MARK
    for part in parts:
        text += f"\n{part.rstrip()}\n"
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
