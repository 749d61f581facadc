"""Tells one model from another: for the keys of cached results, and to notice that a run's files have changed."""

from collections.abc import Iterable
from pathlib import Path

from hyperquant.core.cache import cached_checksum, digest, file_digest
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.files import format_1_files, is_for_people


def identity(checkpoint: Checkpoint) -> str:
    """A hub model's name and revision, or a digest of a folder's `checksums`."""
    if checkpoint.revision:
        return f"{checkpoint.name}@{checkpoint.revision}"
    return digest(checksums(checkpoint))


def checksums(checkpoint: Checkpoint) -> dict[str, str]:
    """The checksum of each file that decides what the model answers: its weights, config, tokenizer and code."""
    files = list(checkpoint.defining_files)
    for file in checkpoint.auxiliary_files:
        if not is_for_people(file):
            files.append(file)
    return checksums_in(checkpoint.path("."), files)


def checksums_in(folder: Path, files: Iterable[str]) -> dict[str, str]:
    """The checksum of each of these files in the folder, by its name."""
    return {file: cached_checksum(folder / file) for file in files}


def format_1_identity(checkpoint: Checkpoint) -> str:
    """The identity that sweeps stored up to version 0.2."""
    if checkpoint.revision:
        return identity(checkpoint)
    files = list(checkpoint.defining_files)
    if not checkpoint.file_format:
        files += format_1_files(checkpoint.files)
    return digest({file: file_digest(checkpoint.path(file)) for file in files})
