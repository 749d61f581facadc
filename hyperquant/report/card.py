"""The export's model card. It may be published, so it names no local folder.

The sections that hyperquant writes are marked, so that rewriting them leaves all else as it is.
"""

import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from hyperquant.config import catalog
from hyperquant.config.portable import with_relative_paths
from hyperquant.config.recipes import as_yaml
from hyperquant.config.schema import Recipe
from hyperquant.core.private import last_name
from hyperquant.core.result import Result
from hyperquant.core.run_files import MODEL
from hyperquant.model.card_metadata import FRONT_MATTER, card_metadata
from hyperquant.model.files import ADAPTER_CARD, ADAPTER_TERMS, CARD, SOURCE_CARD, is_for_people
from hyperquant.report import wording
from hyperquant.report.text import in_markdown, markdown_table
from hyperquant.serve.command import for_another_machine

_TERMS = re.compile(r"license.*|extra_gated_.*")
_KEPT_METADATA = re.compile(rf"{_TERMS.pattern}|language|pipeline_tag|library_name")
_SAFE_IN_A_LINK = re.compile(r"[\w. -]+")
_START = "<!-- hyperquant rewrites this section: {name} -->"
_END = "<!-- end of hyperquant's section -->"
# The shapes of our sections in a card that has no marks, as the first releases wrote it.
_UNMARKED = {
    "about": r"^# .+ in .+\n\n(?:.+\n\n)?This is .+ by hyperquant\..*",
    "serving": r"^## Serving\n\nIt was made for .*\n\n(`{3,})sh\n(?:.*\n)+?\1$",
    "results": r"^## Results\n\n.+(?:\n\n(?:\|.*(?:\n\|.*)*|(?:Measured on|Scored in|With the chat template:) .*))+",
    "recipe": r"^## Recipe\n\n(?:This command repeats .*\n\n(`{3,})sh\n.*\n\1\n\n)?(`{3,})yaml\n(?:.*\n)+?\2$",
}


def model_card(
    result: Result,
    recipe: Recipe,
    export: Path,
    repository: str | None = None,
    command: str = "",
    earlier: Path | None = None,
) -> bytes:
    """Returns the model card for the export in the folder `export`, in Markdown, with all that the user has added.

    It is served from that folder, or from the `repository` on the hub if one is given. `command` repeats the run.
    `earlier` is the card of the export that this one replaces.
    """
    source = str(last_name(result.model))
    metadata = _inherited_metadata(export)
    source_link = in_markdown(source)
    if result.revision:  # Only a model from the hub has one.
        metadata["base_model"] = source
        metadata["base_model_relation"] = "quantized"
        source_link = f"[{in_markdown(source)}](https://huggingface.co/{source})"
    if result.base_model:
        source_link = f"the LoRA adapter {source_link}, merged into {in_markdown(last_name(result.base_model))}"
    metadata["tags"] = [recipe.format.tag, "hyperquant"]

    credit = _credit(export, is_merged=bool(result.base_model))
    about = [
        f"# {in_markdown(source)} in {in_markdown(result.scheme)}",
        in_markdown(recipe.description),
        f"This is {source_link}, quantized with {recipe.format.maker} by hyperquant. {credit}",
    ]
    sections = {
        "about": about,
        "serving": [_serving_section(result, repository)],
        "results": _results_section(result),
        "recipe": _recipe_section(recipe, command),
    }
    card = _card_to_update(earlier or export / CARD, metadata, is_of_another_export=earlier is not None)
    for name, parts in sections.items():
        card = _with_section(card, name, "\n\n".join(part.rstrip("\n") for part in parts if part))
    return card.encode(errors="surrogateescape")


def _card_to_update(file: Path, metadata: dict[str, Any], is_of_another_export: bool) -> str:
    """Returns the stored card. Only a new export renews its front matter, and keeps what the user has set there."""
    stored = ""
    if file.is_file():
        stored = _with_marked_sections(file.read_text(encoding="utf-8-sig", errors="surrogateescape"))
    if stored and not is_of_another_export:
        return stored
    inherited = _inherited_metadata(file.parent) if stored else {}
    users = {key: value for key, value in card_metadata(file).items() if inherited.get(key) != value}
    tags = users.pop("tags", None)
    if isinstance(tags, list):
        formats = [entry.tag for entry in catalog.formats().values()]
        metadata["tags"] += [tag for tag in tags if tag not in (*metadata["tags"], *formats)]
    users = {key: value for key, value in users.items() if not str(key).startswith("base_model")}
    front_matter = FRONT_MATTER.match(stored)
    body = stored[front_matter.end() :] if front_matter else stored
    return f"---\n{yaml.safe_dump(metadata | users, allow_unicode=True)}---\n\n{body}"


def _serving_section(result: Result, repository: str | None) -> str:
    """Returns the card's section on serving the export, from its folder or its `repository`. ONNX has none."""
    if not result.serve_command or not result.model_path:
        return ""
    model = repository or "."
    commands = []
    if Path(result.model_path).name != MODEL:
        # The engine is given one file.
        model = Path(result.model_path).name
        if repository:
            commands.append(shlex.join(["hf", "download", repository, model, "--local-dir", "."]))
    commands.append(for_another_machine(result.serve_command, result.engine, result.model_path, model))
    place = "Run" if repository else "In this folder, run"
    target = f"It was made for {catalog.engine(result.engine).title} on {in_markdown(result.gpu)}. {place}:"
    return f"## Serving\n\n{target}\n\n{_code_block('sh', commands)}"


def _inherited_metadata(export: Path) -> dict[str, Any]:
    """The keys of the source's card, over which an adapter's win. Its licence never gets the base's name or link."""
    of_base, of_adapter = _metadata(export / SOURCE_CARD, _KEPT_METADATA), _metadata(export / ADAPTER_CARD, _TERMS)
    renamed = f"{ADAPTER_TERMS}{str(of_adapter.get('license_link')).removeprefix('./')}"
    if any(path.name == renamed for path in export.iterdir()):
        of_adapter["license_link"] = renamed
    if any(key.startswith("license") for key in of_adapter):
        of_base = {key: value for key, value in of_base.items() if not key.startswith("license")}
    return of_base | of_adapter


def _licence(card: Path) -> str:
    metadata = card_metadata(card)
    name = metadata.get("license")
    if name in (None, "other"):
        name = metadata.get("license_name", name)
    if name is None:
        return "licence"
    return f"licence ({in_markdown(name)})"


def _credit(export: Path, is_merged: bool) -> str:
    """Credits the authors, and links to the files that state their terms."""
    of_source = _licence(export / SOURCE_CARD)
    terms = f"their {of_source} applies"
    if is_merged:
        terms = f"both the adapter's {_licence(export / ADAPTER_CARD)} and the base's {of_source} apply"
    credit = f"All credit for the model goes to its authors, and {terms} to this copy."

    links = []
    for path in sorted(export.iterdir()):
        if path.name != CARD and is_for_people(path.name) and _SAFE_IN_A_LINK.fullmatch(path.name):
            links.append(f"[{in_markdown(path.name)}](<{path.name}>)")
    if links:
        credit += f" See {', '.join(links)}."
    return credit


def _results_section(result: Result) -> list[str]:
    def shown(figures: wording.Figures) -> list[str]:
        return [markdown_table(figures.header, figures.rows), in_markdown(figures.method)]

    parts = [f"## Results\n\n{wording.headline(result)}.", *shown(wording.fidelity_table(result))]
    if result.fidelity.sinks and result.fidelity.sinks.formed:
        parts.append("Attention sinks are the first tokens, of those tried, whose very large state the model keeps.")
    if result.fidelity.rerouted:
        parts.append("Other experts chosen is the share of the source's choices of an expert that the export changes.")
    if recovery := wording.shown_recovery(result):
        parts += shown(wording.recovery_table(recovery))
    if result.answers:
        parts += shown(wording.answers_table(result.answers))
    return parts


def _recipe_section(recipe: Recipe, command: str) -> list[str]:
    parts = ["## Recipe"]
    if command:
        parts.append(
            "This command repeats the run with the recipe below. It has the settings that no recipe can hold, such as "
            "the engine. Adjust any paths in it to your machine."
        )
        parts.append(_code_block("sh", [command]))
    return [*parts, _code_block("yaml", [as_yaml(with_relative_paths(recipe, None)).rstrip()])]


def _code_block(language: str, lines: list[str]) -> str:
    text = "\n".join(lines)
    # Backticks in the text must not close the block.
    fence = max(["``", *re.findall("`+", text)], key=len) + "`"
    return f"{fence}{language}\n{text}\n{fence}"


def _metadata(card: Path, keys: re.Pattern[str]) -> dict[str, Any]:
    """Returns these keys of a card's front matter."""
    return {key: value for key, value in card_metadata(card).items() if keys.fullmatch(str(key))}


def _with_section(card: str, name: str, text: str) -> str:
    """Returns the card with this text in the named section, which goes to the end if the card lacks it."""
    start = re.escape(_START.format(name=name))
    # If its end mark has been deleted, the section must not run on through the user's text to the next one's.
    found = re.search(f"^{start}\n(?:(?!<!-- hyperquant).*\n)*?{re.escape(_END)}", card, re.MULTILINE)
    if found:
        return card[: found.start()] + _marked(name, text) + card[found.end() :]
    if not text:
        return card
    return f"{card.rstrip()}\n\n{_marked(name, text)}\n"


def _with_marked_sections(card: str) -> str:
    """Returns a stored card with our sections marked, if they are not yet."""
    if _END in card:
        return card
    for name, shape in _UNMARKED.items():
        found = re.search(shape, card, re.MULTILINE)
        if found:
            card = card[: found.start()] + _marked(name, found[0]) + card[found.end() :]
    return card


def _marked(name: str, text: str) -> str:
    return f"{_START.format(name=name)}\n\n{text}\n\n{_END}"
