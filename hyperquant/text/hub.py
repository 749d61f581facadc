"""Streams the rows of a hub data set, so that only its first rows are downloaded."""

from collections.abc import Iterator
from typing import Any

import datasets

from hyperquant.config.catalog import NamedDataset
from hyperquant.core.errors import Problem, RequestError, first_line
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
    candidates = _USUAL_SPLITS[source.purpose]
    if split:
        candidates = [split]

    try:
        splits = datasets.load_dataset(path, subset, streaming=True)
        for candidate in candidates:
            if candidate in splits:
                yield from splits[candidate]
                return
    except Exception as error:  # The library has no common base for its network and format errors.
        fix = f"Use a local file ({source.key}=my.jsonl), or text from the model itself ({source.key}=self)."
        message = f"The data set {path} cannot be reached or read: {first_line(error)}."
        raise RequestError(Problem(source.key, message, fix)) from error
    message = f"{path} has no split {split or 'of a usual name'}."
    raise RequestError(Problem(f"recipe.{source.purpose}.split", message, f"Choose from {', '.join(splits)}."))
