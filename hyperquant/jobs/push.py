"""Uploads a finished run's export, card and recipe to a repository on the hub, in one commit."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors

from hyperquant.core.errors import HyperquantError, Problem, RequestError, RunError, first_line, some
from hyperquant.core.hub_faults import OFFLINE, TIMEOUT_SECONDS, HubFault, hub_fault
from hyperquant.core.progress import Progress
from hyperquant.jobs.upload import Upload

_ATTRIBUTES = ".gitattributes"
"""The hub gives each new repository this file."""


def push(upload: Upload, repository: str, progress: Progress, public: bool = False, overwrite: bool = False) -> str:
    """Makes these files all that the repository holds, and returns the commit's hash.

    Raises RequestError if the repository may not be used, and RunError if the upload fails. Either way its files stay
    as they were.
    """
    api = HfApi()
    with _explaining_faults(repository):
        try:
            info = api.model_info(repository, timeout=TIMEOUT_SECONDS)
        except errors.RepositoryNotFoundError:
            api.create_repo(repository, private=not public, exist_ok=True)
            # The hub is asked again, since someone else may have made it first, or a policy may have had its say.
            info = api.model_info(repository, timeout=TIMEOUT_SECONDS)
    _require_visibility(repository, is_public=not info.private, public=public)
    present = sorted(file.rfilename for file in info.siblings or () if file.rfilename != _ATTRIBUTES)
    if present and not overwrite:
        fix = "Choose another name, or add --overwrite to replace all of its files. Its history keeps the old ones."
        raise RequestError(Problem(repository, f"It already holds {some(present)}.", fix))

    # An engine would load another model's shard, index or chat template along with ours.
    stale = [file for file in present if file not in upload.files]
    operations: list[CommitOperationAdd | CommitOperationDelete] = []
    with _explaining_faults(repository), progress.stage(f"Uploading {len(upload.files)} files"):
        for file in stale:
            operations.append(CommitOperationDelete(file, is_folder=False))
        for file, content in upload.files.items():
            operations.append(CommitOperationAdd(file, content))
        commit = api.create_commit(repository, operations, commit_message=upload.title, parent_commit=info.sha)
        after = api.model_info(repository, revision=commit.oid, timeout=TIMEOUT_SECONDS)
    if stale:
        progress.say(f"Removed from {repository}: {some(stale, 12)}.")
    missing = sorted(upload.files.keys() - {file.rfilename for file in after.siblings or ()})
    if missing:
        fix = "Its .gitignore left them out, and is gone now. Run the command again with --overwrite."
        raise RunError(Problem(repository, f"The hub did not take {some(missing)}.", fix))
    return commit.oid


def _require_visibility(repository: str, is_public: bool, public: bool) -> None:
    """A change would reach all of the repository's history, so that is left to its owner."""
    if is_public and not public:
        fix = "Add --public to publish the model there, or name a new repository, which will be private."
        raise RequestError(Problem(repository, "It is public, so nothing was uploaded.", fix))
    if public and not is_public:
        fix = "Leave out --public, or first make it public in its settings on the hub, with all of its history."
        raise RequestError(Problem(repository, "It is private, and push does not change that.", fix))


@contextmanager
def _explaining_faults(repository: str) -> Iterator[None]:
    try:
        yield
    except HyperquantError:
        raise
    except errors.HFValidationError as error:
        message = f"It is not a name that the hub takes: {first_line(error)}."
        raise RequestError(Problem(repository, message, "Write it as OWNER/NAME.")) from error
    except Exception as error:  # The client has no common base for its errors.
        fault = hub_fault(error) or HubFault(first_line(error), "Run the command again.")
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            fix = f"Run `hf auth login`, or set HF_TOKEN, with a token that may write to {Path(repository).parent}."
            message = f"The hub does not let you write to it (HTTP {status})."
            raise RequestError(Problem(repository, message, fix)) from error
        if status == 412:
            fault = HubFault("someone changed it meanwhile", "Look at what it holds now, and run the command again.")
        problem = Problem(repository, f"The push failed: {fault.cause}.", fault.fix)
        if fault == OFFLINE:
            raise RequestError(problem) from error
        raise RunError(problem) from error
