"""Tells one model from another, for the keys of cached results."""

from hyperquant.core.cache import digest, file_digest
from hyperquant.model.checkpoint import Checkpoint


def identity(checkpoint: Checkpoint) -> str:
    """A hub model's name and revision, or a digest of a folder's contents."""
    if checkpoint.revision:
        return f"{checkpoint.name}@{checkpoint.revision}"
    digests = {}
    for file in [*checkpoint.defining_files, *checkpoint.auxiliary_files]:
        digests[file] = file_digest(checkpoint.path(file))
    return digest(digests)
