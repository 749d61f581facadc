"""Decides whether a finished run may be published, and uploads its export, card and recipe in one commit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors

from hyperquant.config.digests import PATH_KEYS, Digests, content_digest
from hyperquant.config.first_line import command_of
from hyperquant.config.hub_recipe import PREFIX
from hyperquant.core.errors import HyperquantError, Problem, RequestError, RunError, first_line, some
from hyperquant.core.hub_faults import OFFLINE, TIMEOUT_SECONDS, HubFault, hub_fault
from hyperquant.core.private import for_sharing
from hyperquant.core.progress import Progress
from hyperquant.core.result import Result
from hyperquant.core.run_files import RECIPE
from hyperquant.jobs.folder import RunFolder
from hyperquant.jobs.migration import WITHOUT_CHECKSUMS
from hyperquant.jobs.provenance import changed_in_export, require_same_recipe
from hyperquant.jobs.saved_recipe import SavedRecipe
from hyperquant.model.files import CARD, is_for_people, is_vocabulary
from hyperquant.report.card import model_card

# A weight file's metadata is at its start.
_BYTES_SEARCHED = 4 << 20
_URL = re.compile(rb"https?://[\w./~%+:@-]+")
_ATTRIBUTES = ".gitattributes"
"""The hub gives each new repository this file."""
_Files = dict[str, Path | bytes]
"""The files to publish, each by its name in the repository, as a path or as its contents."""


def files_to_push(
    folder: RunFolder, result: Result, repository: str, progress: Progress, allow_missed_gate: bool
) -> _Files:
    """Returns what to upload of the run in `folder`. Raises RequestError if it is not fit to be published."""
    _require_finished(folder, result, allow_missed_gate)
    saved = SavedRecipe.read(folder.path)
    require_same_recipe(result, saved.recipe)
    with progress.stage("Comparing the export with what was verified"):
        changed = changed_in_export(result, folder.model)
    if changed:
        fix = f"Restore them, or make the model again from {folder.path / RECIPE}."
        raise RequestError(Problem(str(folder.model), f"{some(changed)} changed after it was verified.", fix))

    files: _Files = {}
    left_out = []
    for path in sorted(folder.model.rglob("*")):
        name = path.relative_to(folder.model).as_posix()
        if name in result.export_checksums or (is_for_people(name) and path.is_file() and not path.is_symlink()):
            files[name] = path
        elif not path.is_dir():
            left_out.append(name)
    if left_out:
        progress.warn(f"Not uploaded, since they are no part of the verified export: {some(left_out, 12)}.")
    recipe_text = saved.text(None, f"{PREFIX}{repository}")
    files[CARD] = model_card(for_sharing(result), saved.recipe, folder.model, repository, command_of(recipe_text))
    files[RECIPE] = recipe_text.encode()

    problems = [*_paths_in(files, _local_folders(folder, result, saved)), *_texts_among(files, saved)]
    if problems:
        raise RequestError(*problems)
    return files


def _require_finished(folder: RunFolder, result: Result, allow_missed_gate: bool) -> None:
    def refuse(message: str, fix: str) -> None:
        raise RequestError(Problem(str(folder.path), message, fix))

    if result.status == "skipped":
        refuse("This job was skipped, so it has no model of its own.", "Name a run that made one.")
    if result.checkpoint:
        refuse("It measures a checkpoint that was quantized elsewhere.", "Name a run that made its own model.")
    if not result.model_path or not folder.model.is_dir():
        refuse("This run has no verified model.", "See its report.html, and run its job again.")
    if result.status == "failed":
        fix = "Finish it with `hyperquant evaluate`, or with its own command."
        refuse("Its evaluation failed or was stopped.", fix)
    if not result.export_checksums:
        fix = f"Make the model again from {folder.path / RECIPE}, and push that run."
        refuse(f"It is {WITHOUT_CHECKSUMS}, so nothing shows that its model is as it was verified.", fix)
    if result.status == "gate_missed" and not allow_missed_gate:
        reasons = " ".join(str(result.error).splitlines())
        fix = "To push it anyway, add --allow-missed-gate. Its card says so."
        refuse(f"It missed its accuracy gate. {reasons}", fix)


def _local_folders(folder: RunFolder, result: Result, saved: SavedRecipe) -> set[str]:
    """The paths that this run knows of, and the folders above them. One as short as /tmp gives nothing away."""
    data = saved.recipe.model_dump()
    names = [str(folder.path), str(Path.home()), result.run_folder, saved.command.get("task_dir")]
    names += [key.value(data) for key in PATH_KEYS]
    folders = set()
    if len(Path.home().parts) == 2:  # Such as /root.
        folders.add(str(Path.home()))
    for name in names:
        path = Path(name or "")
        if path.is_absolute() and len(path.parts) > 2:
            folders.add(str(Path(*path.parts[:3])))
    return folders


def _paths_in(files: _Files, folders: set[str]) -> Iterator[Problem]:
    for name, content in files.items():
        if is_vocabulary(name):
            continue
        if isinstance(content, Path):
            with content.open("rb") as file:
                content = file.read(_BYTES_SEARCHED)
        for folder in sorted(folders):
            if _names_folder(content, folder):
                fix = "Take it out of the source's file, and make the model again."
                if is_for_people(name):
                    fix = f"Take it out of the run's model/{name}."
                elif name == RECIPE:
                    fix = f"Take it out of the run's {RECIPE}."
                yield Problem(name, f"It holds a path of this machine, under {folder}.", fix)
                break


def _names_folder(content: bytes, folder: str) -> bool:
    """Whether a path in the content starts at this folder. The middle of a URL or of another path is none."""
    pattern = re.escape(folder.encode())
    if not re.search(pattern, content):
        return False
    if len(Path(folder).parts) == 2:
        pattern += rb"(?=/[\w.])"  # By itself, /root is a token in many vocabularies.
    # In a binary file, any byte may stand beside a text.
    if b"\0" not in content:
        pattern = rb"(?:(?<![\w.~-])|(?<=\\[nt]))" + pattern + rb"(?![\w-]|\.\w)"
    return re.search(pattern, _URL.sub(b" ", content)) is not None


def _texts_among(files: _Files, saved: SavedRecipe) -> Iterator[Problem]:
    """A text in the source's folder is copied into the export if it has a name such as terms.txt."""
    digests = saved.recipe.digests or Digests()
    texts = {digests.calibration, digests.evaluation, digests.perplexity, digests.answers}
    for name, content in files.items():
        if isinstance(content, Path) and is_for_people(name) and content_digest(content) in texts:
            yield Problem(name, "It is a text that this run was calibrated or evaluated on.", f"Delete {content}.")


def push(files: _Files, result: Result, repository: str, progress: Progress, public: bool, overwrite: bool) -> str:
    """Makes these files of a run all that the repository holds, and returns the commit's hash.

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
    # A change of visibility would reach all of the repository's history, so that is left to its owner.
    if not info.private and not public:
        fix = "Add --public to publish the model there, or name a new repository, which will be private."
        raise RequestError(Problem(repository, "It is public, so nothing was uploaded.", fix))
    if info.private and public:
        fix = "Leave out --public, or first make it public in its settings on the hub, with all of its history."
        raise RequestError(Problem(repository, "It is private, and push does not change that.", fix))
    present = sorted(file.rfilename for file in info.siblings or () if file.rfilename != _ATTRIBUTES)
    if present and not overwrite:
        fix = "Choose another name, or add --overwrite to replace all of its files. Its history keeps the old ones."
        raise RequestError(Problem(repository, f"It already holds {some(present)}.", fix))

    # An engine would load another model's shard, index or chat template along with ours.
    stale = [file for file in present if file not in files]
    title = f"Add {Path(str(result.model)).name} in {result.scheme}, made by hyperquant"
    with _explaining_faults(repository), progress.stage(f"Uploading {len(files)} files"):
        deletions = [CommitOperationDelete(file, is_folder=False) for file in stale]
        additions = [CommitOperationAdd(file, content) for file, content in files.items()]
        commit = api.create_commit(repository, deletions + additions, commit_message=title, parent_commit=info.sha)
        after = api.model_info(repository, revision=commit.oid, timeout=TIMEOUT_SECONDS)
    if stale:
        progress.say(f"Removed from {repository}: {some(stale, 12)}.")
    missing = sorted(files.keys() - {file.rfilename for file in after.siblings or ()})
    if missing:
        fix = "Its .gitignore left them out, and is gone now. Run the command again with --overwrite."
        raise RunError(Problem(repository, f"The hub did not take {some(missing)}.", fix))
    return commit.oid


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
