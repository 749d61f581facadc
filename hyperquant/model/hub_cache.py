"""Finds a hub model on this machine, for when the hub cannot be asked.

We download by commit, and the hub's client then does not note which branch that commit was. So our own cache keeps
that, and the tensors' headers, which are all that a plan needs.
"""

from dataclasses import replace
from pathlib import Path

from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name

from hyperquant.core import cache
from hyperquant.core.errors import RequestError
from hyperquant.model.checkpoint import Checkpoint, Tensor
from hyperquant.model.files import ADAPTER_CONFIG, CONFIG, is_vocabulary
from hyperquant.model.folder import read_model_or_adapter

_MAIN = "main"


def remember(checkpoint: Checkpoint, revision: str | None) -> None:
    """Keep the facts that the hub gave for `checkpoint`, and that they were its answer for `revision`."""
    headers = {}
    for name, tensor in checkpoint.tensors.items():
        headers[name] = [tensor.dtype, tensor.shape, tensor.file]
    facts = {"config": checkpoint.config, "headers": headers, "files": checkpoint.files}

    branches = _branches(checkpoint.name)
    branch = revision or _MAIN
    if checkpoint.revision and not REGEX_COMMIT_HASH.fullmatch(branch):
        newest_first = [checkpoint.revision, *branches.get(branch, [])]
        branches[branch] = list(dict.fromkeys(newest_first))
    cache.store("hub-facts", [checkpoint.name, checkpoint.revision], facts)
    cache.store("hub-branches", checkpoint.name, branches)


def find(model: str, revision: str | None) -> Checkpoint | None:
    """Return `model` at `revision` as it was last downloaded, or else its facts with no folder, or else None."""
    candidates = _candidates(model, revision or _MAIN)
    for commit in candidates:
        checkpoint = _read_snapshot(model, commit)
        if checkpoint:
            return checkpoint
    for commit in candidates:
        facts = cache.recall("hub-facts", [model, commit])
        if facts:
            tensors = {}
            for name, (dtype, shape, file) in facts["headers"].items():
                tensors[name] = Tensor(dtype, tuple(shape), file)
            return Checkpoint(model, facts["config"], tensors, tuple(facts["files"]), commit)
    return None


def may_lack_files(downloaded: Checkpoint) -> bool:
    """Return whether it is an adapter of which another program, as peft does, may have left out the tokenizer."""
    if not downloaded.is_adapter or any(map(is_vocabulary, downloaded.files)):
        return False
    return cache.recall("hub-facts", [downloaded.name, downloaded.revision]) is None


def commits(model: str) -> list[str]:
    """Return the commits of `model` of which the hub's cache holds any file."""
    return sorted(snapshot.name for snapshot in _repository(model).glob("snapshots/*"))


def downloaded_commits(model: str) -> list[str]:
    """Return the commits of `model` of which the hub's cache holds all the weights."""
    return [commit for commit in commits(model) if _read_snapshot(model, commit)]


def _candidates(model: str, revision: str) -> list[str]:
    """Return the commits that `revision` is known to have stood for, the likeliest first."""
    branches = _branches(model)
    candidates = list(branches.get(revision, []))
    # This finds a commit's own hash, and a branch that another program downloaded.
    for file in (CONFIG, ADAPTER_CONFIG):
        config = try_to_load_from_cache(model, file, revision=revision)
        if isinstance(config, str):
            candidates.append(Path(config).parent.name)
    if candidates or revision != _MAIN:
        return candidates

    # The hub's cache may have come without ours, as from another machine. A lone download is then the one meant.
    downloaded = downloaded_commits(model)
    if len(downloaded) == 1 and not _is_on_a_branch(model, downloaded[0]):
        candidates.append(downloaded[0])
    return candidates


def _is_on_a_branch(model: str, commit: str) -> bool:
    """Return whether we or the hub's client have noted `commit` under the name of a branch or tag."""
    for known_commits in _branches(model).values():
        if commit in known_commits:
            return True
    return any(ref.is_file() and ref.read_text() == commit for ref in _repository(model).glob("refs/**/*"))


def _branches(model: str) -> dict[str, list[str]]:
    """Return the commits that the hub has given us for each branch or tag of `model`, the newest first."""
    return cache.recall("hub-branches", model) or {}


def _read_snapshot(model: str, commit: str) -> Checkpoint | None:
    """Return the model at `commit`, or None unless the hub's cache holds all its weights."""
    try:
        checkpoint = read_model_or_adapter(_repository(model) / "snapshots" / commit)
    except RequestError:
        return None
    # A model without its tokenizer is refused later, but an adapter would be given its base's.
    facts = cache.recall("hub-facts", [model, commit])
    if checkpoint.is_adapter and facts:
        listed = replace(checkpoint, files=tuple(facts["files"]), folder=None)
        if not set(listed.auxiliary_files) <= set(checkpoint.files):
            return None
    return replace(checkpoint, name=model, revision=commit)


def _repository(model: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=model, repo_type="model")
