"""Tells one model from another: for the keys of cached results, and to notice that a run's files have changed."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from hyperquant.core.cache import cached_checksum, digest, file_digest
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.files import format_1_files, is_for_people


def identity(checkpoint: Checkpoint) -> str:
    """A hub model's name and revision, or a digest of a folder's `checksums`. An adapter's covers its base too."""
    if checkpoint.merge:
        return digest([identity(part) for part in checkpoint.parts])
    if checkpoint.revision:
        return f"{checkpoint.name}@{checkpoint.revision}"
    return digest(checksums(checkpoint))


def checksums(checkpoint: Checkpoint) -> dict[str, str]:
    """The checksum of each file that decides what the model answers: its weights, config, tokenizer and code.

    The files of an adapter's base are listed under base/. A base on the hub, which need not have been downloaded, is
    listed as one entry with its `identity`.
    """
    if checkpoint.merge:
        adapter, base = checkpoint.parts
        if base.revision:
            return checksums(adapter) | {"base/revision": identity(base)}
        return checksums(adapter) | {f"base/{file}": value for file, value in checksums(base).items()}
    files = list(checkpoint.defining_files)
    for file in checkpoint.auxiliary_files:
        if not is_for_people(file):
            files.append(file)
    return {file: cached_checksum(checkpoint.path(file)) for file in files}


def model_digest(file_checksums: Mapping[str, str]) -> str:
    """The digest that a recipe has of a local model with these `checksums`."""
    # A model that is one file may be renamed.
    if len(file_checksums) == 1:
        return digest(list(file_checksums.values()))
    return digest(dict(file_checksums))


def checksums_in(folder: Path, files: Iterable[str]) -> dict[str, str]:
    """The checksum of each of these files in the folder, by its name."""
    return {file: cached_checksum(folder / file) for file in files}


def format_1_identity(checkpoint: Checkpoint) -> str:
    """The identity that sweeps stored up to version 0.2."""
    if checkpoint.revision or checkpoint.merge:
        return identity(checkpoint)
    files = list(checkpoint.defining_files)
    if not checkpoint.file_format:
        files += format_1_files(checkpoint.files)
    return digest({file: file_digest(checkpoint.path(file)) for file in files})
