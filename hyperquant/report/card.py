"""The export's model card. It may be published, so it names no local folder."""

import re
from pathlib import Path
from typing import Any

import yaml

from hyperquant.config.schema import Recipe
from hyperquant.core.result import Result
from hyperquant.model.checkpoint import CARD, SOURCE_CARD, states_terms
from hyperquant.report import wording
from hyperquant.report.text import in_markdown, markdown_table

_KEPT_METADATA = re.compile(r"license.*|language|pipeline_tag|library_name|extra_gated_.*")
_MAKERS = {"gguf": ("llama.cpp", "gguf"), "nf4": ("bitsandbytes", "bitsandbytes")}
_MOST_METADATA = 100_000


def model_card(result: Result, recipe: Recipe, export: Path) -> str:
    source = str(_without_folders(result.model))
    metadata = _source_metadata(export / SOURCE_CARD)
    if result.revision:
        metadata |= {"base_model": source, "base_model_relation": "quantized"}
    credit = f"[{in_markdown(source)}](https://huggingface.co/{source})" if result.revision else in_markdown(source)
    terms = [path.name for path in sorted(export.iterdir()) if path.name != CARD and states_terms(path.name)]
    links = ", ".join(f"[{in_markdown(name)}](<{name}>)" for name in terms if re.fullmatch(r"[\w. -]+", name))
    licence = f" ({in_markdown(metadata['license'])})" if "license" in metadata else ""
    maker, tag = _MAKERS.get(recipe.format, ("AMD Quark", "quark"))
    recovery = wording.shown_recovery(result)
    recipe_text = yaml.safe_dump(_without_folders(recipe.model_dump(mode="json")), sort_keys=False, allow_unicode=True)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", recipe_text)), default=0))
    parts = [
        f"---\n{yaml.safe_dump(metadata | {'tags': [tag, 'hyperquant']}, allow_unicode=True)}---",
        f"# {in_markdown(source)} in {in_markdown(result.scheme)}",
        in_markdown(recipe.description),
        f"This is {credit}, quantized with {maker} by hyperquant. All credit for the model goes to its authors, "
        f"and their licence{licence} applies to this copy." + (f" See {links}." if links else ""),
        f"## Results\n\n{wording.headline(result)}.",
        markdown_table(["", "source", "quantized"], wording.fidelity_rows(result)),
        in_markdown(wording.measured_on(result)) if result.fidelity.text else "",
        markdown_table(*wording.recovery_table(recovery)) if recovery else "",
        f"## Recipe\n\n{fence}yaml\n{recipe_text}{fence}",
    ]
    return "\n\n".join(part.rstrip("\n") for part in parts if part) + "\n"


def _source_metadata(card: Path) -> dict[str, Any]:
    text = card.read_text(encoding="utf-8-sig", errors="replace") if card.exists() else ""
    front = re.match(r"\s*---\n(.*?)\n---", text[:_MOST_METADATA], re.DOTALL)
    try:
        metadata = yaml.safe_load(front[1]) if front else None
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}  # The card itself is kept and linked, licence and all.
    return {k: v for k, v in metadata.items() if _KEPT_METADATA.fullmatch(str(k))} if isinstance(metadata, dict) else {}


def _without_folders(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value
