"""Opens a model by its name, which is a folder or a hub id, and brings its files to this machine."""

import os
import re
from dataclasses import replace
from pathlib import Path

from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.locations import absolute
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.expansion import expanded
from hyperquant.model.folder import read_model_or_adapter

_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)


def is_hub_id(name: str) -> bool:
    """Return whether `name` has the form of a hub id and is not also a path on this machine."""
    return bool(_HUB_ID.fullmatch(name)) and not absolute(name).exists()


def open_model(
    name: str, revision: str | None = None, base_model: str | None = None, base_revision: str | None = None
) -> Checkpoint:
    """Return the facts of the model in the folder or hub repository `name`, with no weights read.

    An adapter is given merged into `base_model`, or else into the base that it names.
    """
    model = open_as_stored(name, revision)
    if model.is_adapter:
        from hyperquant.model.adapter import merged, open_base

        return merged(model, open_base(model, base_model, base_revision))
    for key, value in (("recipe.base_model", base_model), ("recipe.base_revision", base_revision)):
        if value:
            message = f"It is for the base of an adapter, but {model.name} is a whole model."
            raise RequestError(Problem(key, message, f"Set {key}=null."))
    return model


def open_as_stored(name: str, revision: str | None = None) -> Checkpoint:
    """Like open_model, but an adapter is given by itself."""
    if is_hub_id(name):
        from hyperquant.model.hub import read_hub

        return read_hub(name, revision)
    if not os.path.isdir(absolute(name)):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        fix = "Name a model's folder, or a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
        raise RequestError(Problem("model", f"There is no folder {absolute(name)}.", fix))
    return read_model_or_adapter(absolute(name))


def with_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with its weights on this machine, downloading them if need be."""
    if checkpoint.folder:
        return checkpoint
    from hyperquant.model import adapter, hub

    if checkpoint.merge:
        return adapter.merged(*map(with_weights, checkpoint.parts))
    downloaded = hub.download(checkpoint)
    return expanded(downloaded) if checkpoint.storage else downloaded


def with_tokenizer(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with its config and tokenizer on this machine. No weights are downloaded."""
    if checkpoint.folder:
        return checkpoint
    from hyperquant.model import adapter, hub

    if checkpoint.merge:
        return adapter.merged(*map(with_tokenizer, checkpoint.parts))
    return replace(checkpoint, folder=hub.fetch(checkpoint))


def folder_with_tokenizer(checkpoint: Checkpoint) -> Path:
    """Return a local folder that holds the checkpoint's tokenizer."""
    return with_tokenizer(checkpoint).path(".")
