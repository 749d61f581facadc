"""Presents a LoRA adapter and its base as the merged model, which exists only as headers and a list of files.

runtime/merge.py computes each changed tensor as it is read. The rest of the code sees one whole model.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from hyperquant.core.errors import Problem, RequestError
from hyperquant.model.adapter.changes import Changes
from hyperquant.model.adapter.options import SAVE_AGAIN, read_options
from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.checkpoint import Checkpoint, Merge
from hyperquant.model.files import (
    ADAPTER_CARD,
    ADAPTER_TERMS,
    CARD,
    CONFIG,
    TOKENIZER_CONFIG,
    is_for_people,
    is_vocabulary,
)

_PARTS_OF_A_VOCABULARY = ("merges.txt", "added_tokens.json")


def merged(adapter: Checkpoint, base: Checkpoint, read_tokenizer_config: Callable[[], dict[str, Any]]) -> Checkpoint:
    """The model that peft's merge_and_unload would make, under the adapter's name. No weights are read.

    Raises RequestError for an option that cannot be merged, and for a tensor that has no place in the base.
    """
    options = read_options(adapter)
    anatomy = anatomy_of(base)
    if anatomy.embedding is None or anatomy.has_conv1d:
        message = f"The adapter's base, {base.name}, is not a decoder-only language model with linear layers."
        raise RequestError(Problem("model", message, "Name a fine-tune of a model such as a Llama, Qwen or Granite."))
    if not adapter.tensors:
        raise RequestError(Problem("model", f"The adapter {adapter.name} holds no tensors.", SAVE_AGAIN))
    changes = Changes(adapter, options, base, anatomy)

    config = deepcopy(base.config)
    text_config = config.get("text_config") or config
    rows = changes.tensors[anatomy.embedding].shape[0]
    if rows != base.tensors[anatomy.embedding].shape[0]:
        text_config["vocab_size"] = rows
        if "vocab_size" in config:
            config["vocab_size"] = rows
    if changes.unties_head:
        config["tie_word_embeddings"] = text_config["tie_word_embeddings"] = False

    adapters_files = from_adapter(adapter, base)
    kept = sorted([*adapters_files, *from_base(base, adapters_files, read_tokenizer_config)])
    merge = Merge(adapter, base, changes.by_tensor, adapters_files)
    # It is on this machine only once both are.
    folder = base.folder and adapter.folder
    return Checkpoint(
        adapter.name, config, changes.tensors, (CONFIG, *kept), adapter.revision, folder, None, base.storage, merge
    )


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
