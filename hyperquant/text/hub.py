"""Streams the rows of a hub data set, so that only its first rows are downloaded."""

import os
from collections.abc import Iterator
from typing import Any

import datasets
import huggingface_hub as hub
from huggingface_hub import errors

from hyperquant.config.catalog import NamedDataset
from hyperquant.core.errors import Problem, RequestError, first_line
from hyperquant.core.hub_faults import TIMEOUT_SECONDS, HubFault, hub_fault
from hyperquant.text.sources import TextSource

_USUAL_SPLITS = {
    "calibration": ["train", "validation", "test"],
    "evaluation": ["test", "validation", "train"],
}


def stream_rows(source: TextSource, named: NamedDataset | None) -> Iterator[Any]:
    """Yield the rows of a hub data set, or raise RequestError if it cannot be read.

    `named` is its entry in conf/datasets.yaml, if it has one. The recipe's subset and split win over that entry's.
    """
    path = source.name
    subset = source.choice.subset or None
    split = source.choice.split
    if named:
        path = named.path
        subset = subset or named.subset
        split = split or named.splits[source.purpose]
    candidates = [split] if split else _USUAL_SPLITS[source.purpose]

    try:
        splits = datasets.load_dataset(path, subset, streaming=True)
        for candidate in candidates:
            if candidate in splits:
                yield from splits[candidate]
                return
    except Exception as error:  # The library has no common base for its network and format errors.
        other_text = f"a local file ({source.key}=my.jsonl), or the built-in text ({source.key}=general)"
        reason, fix = f"cannot be read: {first_line(error)}", f"Use {other_text}."
        if fault := hub_fault(error) or _ask_the_hub(path):
            reason, fix = f"cannot be reached: {fault.cause}", f"{fault.fix} Or use {other_text}."
        raise RequestError(Problem(source.key, f"The data set {path} {reason}.", fix)) from error
    message = f"{path} has no split {split or 'of a usual name'}."
    raise RequestError(Problem(f"recipe.{source.purpose}.split", message, f"Choose from {', '.join(splits)}."))


def _ask_the_hub(path: str) -> HubFault | None:
    """Return the hub's fault with the data set `path`, if it has one now.

    `datasets` drops the hub's answer from most of its errors, and reports a busy hub as a missing file.
    """
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        return None
    try:
        # Not the card, which even a gated repository shows to everyone.
        url = hub.hf_hub_url(path, ".gitattributes", repo_type="dataset")
        hub.get_hf_file_metadata(url, timeout=TIMEOUT_SECONDS)
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        return hub_fault(error)
    return None
