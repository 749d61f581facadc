"""Which of the files beside the weights a merged model takes from its adapter, and which from its base."""

from collections.abc import Callable
from typing import Any

from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.files import ADAPTER_CARD, ADAPTER_TERMS, CARD, TOKENIZER_CONFIG, is_for_people, is_vocabulary

_PARTS_OF_A_VOCABULARY = ("merges.txt", "added_tokens.json")


def from_adapter(adapter: Checkpoint, base: Checkpoint) -> dict[str, str]:
    """The adapter's files that the merged model keeps, by their names there."""
    kept = {}
    for file in adapter.auxiliary_files:
        if file.lower() == CARD.lower():
            kept[ADAPTER_CARD] = file  # It is often all that states the adapter's licence.
        elif is_for_people(file) and file in base.files:
            kept[f"{ADAPTER_TERMS}{file}"] = file
        else:
            kept[file] = file
    return kept


def from_base(
    base: Checkpoint, adapters_files: dict[str, str], tokenizer_config: Callable[[], dict[str, Any]]
) -> list[str]:
    """The base's files that the merged model keeps: all but those that would be read in place of the adapter's.

    `tokenizer_config` reads the adapter's, which may take a download.
    """
    hidden = set(adapters_files)
    if any(map(is_vocabulary, adapters_files)):
        hidden.update(filter(is_vocabulary, base.files), _PARTS_OF_A_VOCABULARY)
    templates = list(filter(_is_chat_template, base.files))
    if any(map(_is_chat_template, adapters_files)):
        hidden.update(templates)
    if TOKENIZER_CONFIG in adapters_files:
        hidden.add("special_tokens_map.json")
        if not hidden.issuperset(templates) and tokenizer_config().get("chat_template"):
            hidden.update(templates)
    return [file for file in base.auxiliary_files if file not in hidden]


def _is_chat_template(file: str) -> bool:
    return file.startswith(("chat_template", "additional_chat_templates/"))
