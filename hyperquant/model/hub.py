"""Reads a hub model's facts without its weights, and downloads them when they are needed.

When the hub cannot be asked, the model is looked for on this machine. We download by commit, and the hub's client then
does not note which branch that was. So our own cache keeps that, and the tensors' headers, for the plan.
"""

import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors, try_to_load_from_cache
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name

from hyperquant.core import cache
from hyperquant.core.errors import HyperquantError, Problem, RequestError, RunError, first_line, some
from hyperquant.core.hub_faults import NOT_THE_HUB, OFFLINE, TIMEOUT_SECONDS, HubFault, hub_fault
from hyperquant.model.checkpoint import Checkpoint, Tensor
from hyperquant.model.files import (
    ADAPTER_CONFIG,
    CONFIG,
    INDEX,
    MODELOPT_CONFIG,
    PICKLED_ADAPTER,
    SINGLE_FILE,
    holds_only_an_adapter,
    is_vocabulary,
)
from hyperquant.model.folder import (
    adapter_weights,
    no_weights,
    read_adapter_header,
    read_json,
    read_model_config,
    read_model_or_adapter,
)

_FILES_AT_ONCE = 8
_log = logging.getLogger(__name__)
_MAIN = "main"


def read_hub(model: str, revision: str | None) -> Checkpoint:
    """Return the facts of the hub model `model` at `revision`, from the cache if the hub cannot answer."""
    # A commit never changes, so the hub has nothing to add to one that has been downloaded.
    if revision in commits(model):
        downloaded = find(model, revision)
        if downloaded and downloaded.folder and not may_lack_files(downloaded):
            return downloaded
    try:
        checkpoint = _read_online(model, revision)
    except errors.RevisionNotFoundError as error:
        problem = Problem("recipe.revision", f"{model} has no revision {revision}.", "Use recipe.revision=null.")
        raise RequestError(problem) from error
    except errors.HFValidationError as error:
        message = f"{model} is neither a folder here nor a hub id ({first_line(error)})."
        raise RequestError(Problem("model", message, "Check the name.")) from error
    except errors.SafetensorsParsingError as error:
        message = f"The weights of {model} are damaged on the hub ({first_line(error)})."
        raise RequestError(Problem("model", message, "Name another revision or model.")) from error
    except json.JSONDecodeError:
        return _read_cached(model, revision, NOT_THE_HUB)
    except RequestError:
        raise
    except Exception as error:  # The client has no common base for its errors.
        fault = hub_fault(error)
        if fault is None:
            raise
        if fault.is_refusal:
            message = f"{model} is not a folder here, and it cannot be downloaded: {fault.cause}."
            raise RequestError(Problem("model", message, fault.fix)) from error
        return _read_cached(model, revision, fault)
    remember(checkpoint, revision)
    return checkpoint


def download(checkpoint: Checkpoint) -> Checkpoint:
    """Download a hub checkpoint's weights, and return the checkpoint with its local folder.

    Only the safetensors files are fetched: many repositories also hold the weights in other formats.
    """
    weights = list(checkpoint.weight_files)
    if weights != [SINGLE_FILE] and not checkpoint.is_adapter:
        weights.append(INDEX)
    folder = fetch(checkpoint, *weights)
    downloaded = read_model_or_adapter(folder)
    return replace(downloaded, name=checkpoint.name, revision=checkpoint.revision, files=checkpoint.files)


def fetch(checkpoint: Checkpoint, *weights: str) -> Path:
    """Download a hub checkpoint's config, tokenizer and the like, and the files `weights`; return their folder.

    A file that is in the cache costs no request.
    """
    small_files = [*checkpoint.config_files, *checkpoint.auxiliary_files]
    try:
        paths = _download_files(checkpoint, small_files)
        # The weights come last, so that a snapshot with all its weights also has its tokenizer.
        _download_files(checkpoint, weights)
    except Exception as error:
        if isinstance(error, OSError) and error.errno:  # A full or read-only disk is not the hub's fault.
            raise
        raise _download_error(checkpoint, [*weights, *small_files], error) from error
    return Path(paths[0]).parent


def _download_files(checkpoint: Checkpoint, files: Sequence[str]) -> list[str]:
    """Download `files` side by side, and return their paths in the cache."""
    # snapshot_download would ask the hub for the list of files, even when all of them are in the cache.
    download_file = partial(hub.hf_hub_download, checkpoint.name, revision=checkpoint.revision)
    try:
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            return list(pool.map(download_file, files))
    except RuntimeError:
        # A thread that cannot connect closes the client that all share, which hides the fault from the others.
        return [download_file(file) for file in files]


def _read_online(model: str, revision: str | None) -> Checkpoint:
    info = hub.model_info(model, revision=revision, timeout=TIMEOUT_SECONDS)
    files = tuple(sorted(sibling.rfilename for sibling in info.siblings or ()))
    if holds_only_an_adapter(files):
        return _read_adapter(Checkpoint(model, {}, {}, files, info.sha))
    if INDEX not in files and SINGLE_FILE not in files:
        raise RequestError(no_weights(model))
    if CONFIG not in files:
        raise RequestError(Problem(model, "It has no config.json.", "Name a model in transformers' format."))
    if MODELOPT_CONFIG in files:
        hub.hf_hub_download(model, MODELOPT_CONFIG, revision=info.sha)
    config = read_model_config(Path(hub.hf_hub_download(model, CONFIG, revision=info.sha)))
    if SINGLE_FILE not in files:
        # get_safetensors_metadata would take a refusal to give the index for a model without one.
        read_json(Path(hub.hf_hub_download(model, INDEX, revision=info.sha)))
    try:
        metadata = hub.get_safetensors_metadata(model, revision=info.sha, timeout=TIMEOUT_SECONDS)
    except errors.NotASafetensorsRepoError as error:
        raise RequestError(no_weights(model)) from error
    tensors = {}
    for file, header in metadata.files_metadata.items():
        tensors.update(_tensors_in(header, file))
    return Checkpoint(model, config, tensors, files, info.sha)


def _read_adapter(listed: Checkpoint) -> Checkpoint:
    """Adds its config and its tensors' headers to an adapter of which only the files' names are known."""
    file = adapter_weights(listed.name, listed.files)
    config = read_json(Path(hub.hf_hub_download(listed.name, ADAPTER_CONFIG, revision=listed.revision)))
    if file == PICKLED_ADAPTER:  # It has no header that could be read by itself.
        return replace(listed, config=config, tensors=read_adapter_header(fetch(listed, file), file))
    header = hub.parse_safetensors_file_metadata(listed.name, file, revision=listed.revision, timeout=TIMEOUT_SECONDS)
    return replace(listed, config=config, tensors=_tensors_in(header, file))


def _tensors_in(header: Any, file: str) -> dict[str, Tensor]:
    return {name: Tensor(tensor.dtype, tuple(tensor.shape), file) for name, tensor in header.tensors.items()}


def _read_cached(model: str, revision: str | None, fault: HubFault) -> Checkpoint:
    """Return the model's facts from the cache, or raise RequestError that names `fault` and what the cache lacks."""
    checkpoint = find(model, revision)
    if checkpoint:
        if may_lack_files(checkpoint):
            _log.warning("The cache holds no tokenizer of %s, so its base's is used: %s.", model, fault.cause)
        if fault != OFFLINE:
            _log.warning("%s is read from the cache, at commit %s: %s.", model, checkpoint.revision, fault.cause)
        return checkpoint

    downloaded = downloaded_commits(model)
    if downloaded:
        message = f"No commit of {model} in the cache is known to be {revision or 'main'}, and {fault.cause}."
        fix = f"Set recipe.revision to one that is there: {', '.join(downloaded)}."
        raise RequestError(Problem("recipe.revision", message, fix))
    if commits(model):
        message = f"The weights of {model} are missing from the cache or damaged there, and {fault.cause}."
    else:
        message = f"{model} is not a folder here or in the cache, and {fault.cause}."
    raise RequestError(Problem("model", message, f"{fault.fix} Or name a local folder."))


def _download_error(checkpoint: Checkpoint, files: list[str], error: Exception) -> HyperquantError:
    """Return the error to raise for a failed download of `files`, which names those that are still missing."""
    look_up = partial(try_to_load_from_cache, checkpoint.name, revision=checkpoint.revision)
    missing = [file for file in files if not isinstance(look_up(file), str)]
    fault = hub_fault(error) or HubFault(f"the download failed ({first_line(error)})", "Run the command again.")
    fix = fault.fix
    downloaded = downloaded_commits(checkpoint.name)
    if downloaded:
        fix += f" Or set recipe.revision to a commit that is in the cache: {', '.join(downloaded)}."
    problem = Problem("model", f"The cache lacks {some(missing)} of {checkpoint.name}, and {fault.cause}.", fix)
    if fault == OFFLINE:
        return RequestError(problem)
    return RunError(problem)


def remember(checkpoint: Checkpoint, revision: str | None) -> None:
    """Keep the facts that the hub gave for `checkpoint`, and that they were its answer for `revision`."""
    headers = {name: [tensor.dtype, tensor.shape, tensor.file] for name, tensor in checkpoint.tensors.items()}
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
            headers = facts["headers"]
            tensors = {name: Tensor(dtype, tuple(shape), file) for name, (dtype, shape, file) in headers.items()}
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
    candidates = list(_branches(model).get(revision, []))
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
        return downloaded
    return []


def _is_on_a_branch(model: str, commit: str) -> bool:
    """Return whether we or the hub's client have noted `commit` under the name of a branch or tag."""
    if any(commit in known for known in _branches(model).values()):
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
