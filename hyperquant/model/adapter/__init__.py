"""Presents a LoRA adapter and its base as the merged model, which exists only as headers.

runtime/merge.py computes each changed tensor as it is read. The rest of the code sees one whole model.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from hyperquant.core.errors import Problem, RequestError
from hyperquant.model.adapter import files
from hyperquant.model.adapter.changes import Changes
from hyperquant.model.adapter.options import SAVE_AGAIN, read_options
from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.checkpoint import Checkpoint, Merge
from hyperquant.model.files import CONFIG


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

    adapters_files = files.from_adapter(adapter, base)
    kept = sorted([*adapters_files, *files.from_base(base, adapters_files, read_tokenizer_config)])
    merge = Merge(adapter, base, changes.by_tensor, adapters_files)
    # It is on this machine only once both are.
    folder = base.folder and adapter.folder
    return Checkpoint(
        adapter.name, config, changes.tensors, (CONFIG, *kept), adapter.revision, folder, None, base.storage, merge
    )
