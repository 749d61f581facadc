"""Decides whether a run may be published, and which files that takes. It asks nothing of the hub."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hyperquant.config.digests import PATH_KEYS, Digests, content_digest
from hyperquant.config.first_line import command_of
from hyperquant.config.hub_recipe import PREFIX
from hyperquant.core.errors import Problem, RequestError, some
from hyperquant.core.private import for_sharing
from hyperquant.core.progress import Progress
from hyperquant.core.result import Result
from hyperquant.core.run_files import RECIPE
from hyperquant.jobs.folder import RunFolder
from hyperquant.jobs.provenance import changed_in_export, require_same_recipe
from hyperquant.jobs.saved_recipe import SavedRecipe
from hyperquant.model.files import CARD, is_for_people, is_vocabulary
from hyperquant.report.card import model_card

# A weight file's metadata is at its start.
_BYTES_SEARCHED = 4 << 20
_URL = re.compile(rb"https?://[\w./~%+:@-]+")


@dataclass(frozen=True)
class Upload:
    """The files to publish, each by its name in the repository, as a path or as its contents."""

    title: str
    files: dict[str, Path | bytes]


def prepare(folder: RunFolder, result: Result, repository: str, progress: Progress, allow_missed_gate: bool) -> Upload:
    """Returns what to upload of the run in `folder`. Raises RequestError if it is not fit to be published."""
    _require_finished(folder, result, allow_missed_gate)
    saved = SavedRecipe.read(folder.path)
    require_same_recipe(result, saved.recipe)
    with progress.stage("Comparing the export with what was verified"):
        changed = changed_in_export(result, folder.model)
    if changed:
        fix = f"Restore them, or make the model again from {folder.path / RECIPE}."
        raise RequestError(Problem(str(folder.model), f"{some(changed)} changed after it was verified.", fix))

    files: dict[str, Path | bytes] = {}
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
    return Upload(f"Add {Path(str(result.model)).name} in {result.scheme}, made by hyperquant", files)


def _require_finished(folder: RunFolder, result: Result, allow_missed_gate: bool) -> None:
    def refuse(message: str, fix: str) -> None:
        raise RequestError(Problem(str(folder.path), message, fix))

    if result.status == "skipped":
        refuse("This job was skipped, so it has no model of its own.", "Name a run that made one.")
    if not result.model_path or not folder.model.is_dir():
        refuse("This run has no verified model.", "See its report.html, and run its job again.")
    if result.status == "failed":
        refuse(
            "Its evaluation failed or was stopped.", "Finish it with `hyperquant evaluate`, or with its own command."
        )
    if not result.export_checksums:
        fix = f"Make the model again from {folder.path / RECIPE}, and push that run."
        refuse("It is of version 0.2 and has no checksums, so nothing shows that its model is as it was verified.", fix)
    if result.status == "gate_missed" and not allow_missed_gate:
        reasons = " ".join(str(result.error).splitlines())
        refuse(
            f"It missed its accuracy gate. {reasons}", "To push it anyway, add --allow-missed-gate. Its card says so."
        )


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


def _paths_in(files: dict[str, Path | bytes], folders: set[str]) -> Iterator[Problem]:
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


def _texts_among(files: dict[str, Path | bytes], saved: SavedRecipe) -> Iterator[Problem]:
    """A text in the source's folder is copied into the export if it has a name such as terms.txt."""
    digests = saved.recipe.digests or Digests()
    texts = {digests.calibration, digests.evaluation, digests.perplexity}
    for name, content in files.items():
        if isinstance(content, Path) and is_for_people(name) and content_digest(content) in texts:
            yield Problem(name, "It is a text that this run was calibrated or evaluated on.", f"Delete {content}.")
