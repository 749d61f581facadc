"""Tells a folder from a hub id."""

import os
import re
from pathlib import Path

from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.locations import absolute
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.expansion import expanded
from hyperquant.model.folder import read_folder

_HUB_ID = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)


def is_hub_id(name: str) -> bool:
    """Return whether `name` has the form of a hub id and is not also a path on this machine."""
    return bool(_HUB_ID.fullmatch(name)) and not absolute(name).exists()


def open_model(name: str, revision: str | None = None) -> Checkpoint:
    """Return the facts of the model in the folder or hub repository `name`, with no weights read."""
    if is_hub_id(name):
        from hyperquant.model.hub import read_hub

        return read_hub(name, revision)
    if not os.path.isdir(absolute(name)):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        fix = "Name a model's folder, or a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
        raise RequestError(Problem("model", f"There is no folder {absolute(name)}.", fix))
    return read_folder(absolute(name))


def with_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with its weights on this machine, downloading them if need be."""
    if checkpoint.folder:
        return checkpoint
    from hyperquant.model.hub import download

    downloaded = download(checkpoint)
    if checkpoint.storage:
        return expanded(downloaded)
    return downloaded


def folder_with_tokenizer(checkpoint: Checkpoint) -> Path:
    """Return a local folder that holds the checkpoint's tokenizer. No weights are downloaded."""
    if checkpoint.folder:
        return checkpoint.folder
    from hyperquant.model.hub import fetch

    return fetch(checkpoint)
