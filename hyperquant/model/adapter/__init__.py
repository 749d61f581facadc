"""Presents a LoRA adapter and its base as the merged model, which exists only as headers and a list of files.

runtime/merge.py computes each changed tensor as it is read. The rest of the code sees one whole model.
"""

import re
from copy import deepcopy

from hyperquant.core.errors import Problem, RequestError
from hyperquant.model.adapter.changes import Changes
from hyperquant.model.adapter.options import SAVE_AGAIN, read_options
from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.checkpoint import Checkpoint, Merge
from hyperquant.model.expansion import declaration, expanded
from hyperquant.model.files import (
    ADAPTER_CARD,
    ADAPTER_TERMS,
    CARD,
    CONFIG,
    TOKENIZER_CONFIG,
    is_for_people,
    is_vocabulary,
)
from hyperquant.model.folder import read_json
from hyperquant.model.locate import open_as_stored, with_tokenizer

_PARTS_OF_A_VOCABULARY = ("merges.txt", "added_tokens.json")
_KEY = "recipe.base_model"
_NAME_IT = f"Name the base with {_KEY}=ID or {_KEY}=FOLDER."
_IN_A_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})")
_BITSANDBYTES_SUFFIX = re.compile(r"(-unsloth)?-bnb-[48]bit$", re.IGNORECASE)


def open_base(adapter: Checkpoint, name: str | None, revision: str | None) -> Checkpoint:
    """The base that the user names, or else the one in the adapter's options. A quantized one is expanded."""
    options = read_options(adapter)
    is_named_by_user = name is not None
    if name in (None, options.base_model_name_or_path):
        name = options.base_model_name_or_path
        revision = revision or options.revision
    if not name:
        raise RequestError(Problem(_KEY, "The adapter does not say which model it was trained on.", _NAME_IT))
    try:
        base = open_as_stored(name, revision)
    except RequestError as error:
        raise _about_the_base(error, name, is_named_by_user) from error

    if base.is_adapter:
        fix = "Merge that one into its own base with peft, and name the saved folder here."
        raise RequestError(Problem(_KEY, f"The adapter's base, {base.name}, is an adapter too.", fix))
    declared = declaration(base)
    if isinstance(declared, dict) and (declared.get("quant_method") == "bitsandbytes" or "load_in_4bit" in declared):
        fix = f"Name the 16-bit model that it was made from, with {_KEY}=ID or {_KEY}=FOLDER."
        if base.revision and _BITSANDBYTES_SUFFIX.search(name):
            fix += f" By its name, that is {_BITSANDBYTES_SUFFIX.sub('', name)}."
        raise RequestError(Problem(_KEY, f"The adapter's base, {base.name}, is quantized with bitsandbytes.", fix))
    try:
        return expanded(base)
    except RequestError as error:
        raise _about_the_base(error, name, is_named_by_user) from error


def _about_the_base(error: RequestError, name: str, is_named_by_user: bool) -> RequestError:
    """The same problems, under the keys that name a base."""
    keys = {"model": _KEY, "recipe.revision": "recipe.base_revision"}
    problems = []
    for problem in error.problems:
        fix = problem.fix.replace("recipe.revision", "recipe.base_revision")
        problems.append(Problem(keys.get(problem.where, problem.where), problem.message, fix))
    if is_named_by_user:
        return RequestError(*problems)
    fix = _NAME_IT
    if cached := _IN_A_HUB_CACHE.search(name):
        fix = f"That was a copy of a hub model, so add {_KEY}={cached[1]}/{cached[2]} recipe.base_revision={cached[3]}."
    return RequestError(Problem("model", f"It is an adapter, and its base, {name}, cannot be read.", fix), *problems)


def merged(adapter: Checkpoint, base: Checkpoint) -> Checkpoint:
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

    adapters_files = _from_adapter(adapter, base)
    kept = sorted([*adapters_files, *_from_base(base, adapter, adapters_files)])
    merge = Merge(adapter, base, changes.by_tensor, adapters_files)
    # It is on this machine only once both are.
    folder = base.folder and adapter.folder
    return Checkpoint(
        adapter.name, config, changes.tensors, (CONFIG, *kept), adapter.revision, folder, None, base.storage, merge
    )


def _from_adapter(adapter: Checkpoint, base: Checkpoint) -> dict[str, str]:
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


def _from_base(base: Checkpoint, adapter: Checkpoint, adapters_files: dict[str, str]) -> list[str]:
    """The base's files that the merged model keeps: all but those that would be read in place of the adapter's."""
    hidden = set(adapters_files)
    if any(map(is_vocabulary, adapters_files)):
        hidden.update(filter(is_vocabulary, base.files), _PARTS_OF_A_VOCABULARY)
    templates = list(filter(_is_chat_template, base.files))
    if any(map(_is_chat_template, adapters_files)):
        hidden.update(templates)
    if TOKENIZER_CONFIG in adapters_files:
        hidden.add("special_tokens_map.json")
        # Reading the adapter's may take a download.
        is_hidden = hidden.issuperset(templates)
        if not is_hidden and read_json(with_tokenizer(adapter).path(TOKENIZER_CONFIG)).get("chat_template"):
            hidden.update(templates)
    return [file for file in base.auxiliary_files if file not in hidden]


def _is_chat_template(file: str) -> bool:
    return file.startswith(("chat_template", "additional_chat_templates/"))
