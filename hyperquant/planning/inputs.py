"""Compares the local model, texts and tasks of a request with the digests in its recipe.

Those also settle what config/bases.py cannot: whether the model that replaced a recipe's adapter is a copy of it.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hyperquant.config.bases import Base
from hyperquant.config.digests import (
    BASE_KEY,
    MODEL_KEY,
    PATH_KEYS,
    TEXT_KEYS,
    UNKNOWN,
    Digests,
    PathKey,
    content_digest,
)
from hyperquant.config.schema import Recipe, Request
from hyperquant.core.errors import Problem, RequestError, some
from hyperquant.core.locations import absolute
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.identity import OF_THE_BASE, checksums, model_digest
from hyperquant.model.locate import is_hub_id, open_as_stored
from hyperquant.planning.own_tasks import task_digests
from hyperquant.planning.plan import with_recipe
from hyperquant.planning.verdict import Verdict

_TASKS = "recipe.evaluation.tasks"
_CALIBRATION = "recipe.calibration.dataset"


def digests_of(request: Request) -> Digests:
    """Returns the digests of the request's local texts and its own tasks, as they are now."""
    data = request.recipe.model_dump()
    texts = {}
    for key in TEXT_KEYS:
        name = key.value(data)
        if name and Path(name).is_absolute():
            # Whoever reads the text reports why it cannot be read.
            with suppress(OSError):
                texts[key.name] = content_digest(Path(name))
    return Digests(**texts, tasks=_own_tasks(request))


def changed_tasks(request: Request, expected: Digests | None) -> list[str]:
    """Returns those of the request's own tasks that have another digest now than the `expected` one."""
    if expected is None or not expected.tasks:
        return []
    present = _own_tasks(request)
    return [name for name in present if expected.tasks.get(name, present[name]) != present[name]]


def model_digests(request: Request, source_checksums: Mapping[str, str]) -> dict[str, str]:
    """Returns, by key, the digests of the request's model and of its base, for each that is local."""
    files: dict[PathKey, dict[str, str]] = {MODEL_KEY: {}, BASE_KEY: {}}
    for file, checksum in source_checksums.items():
        files[BASE_KEY if file.startswith(OF_THE_BASE) else MODEL_KEY][file.removeprefix(OF_THE_BASE)] = checksum
    data = request.recipe.model_dump()
    digests = {}
    for key, file_checksums in files.items():
        if file_checksums and Path(key.value(data) or "").is_absolute():
            digests[key.name] = model_digest(file_checksums)
    return digests


def judge_with_digests(request: Request, judge: Callable[[Request], Verdict]) -> Verdict:
    """Returns what `judge` says of the request, and each way in which its files differ from its recipe's digests."""
    expected = request.recipe.digests
    if expected is None:
        return _without_unread_text(judge(request), request)
    found = Verdict()
    data = request.recipe.model_dump()
    for key in PATH_KEYS:
        name = key.value(data)
        if name and getattr(expected, key.name) and not (key.is_model and request.params):
            _compare_file(key, name, getattr(expected, key.name), request, found)
    _compare_tasks(request, expected, found)
    if _not_of_calibration(found):
        return found

    # The digests say nothing of what is to be made, so no plan and no key has them.
    verdict = judge(with_recipe(request, digests=None))
    verdict.warnings += found.warnings
    if found.mistakes:
        verdict.mistakes = found.mistakes + _not_of_calibration(verdict)
    if verdict.plan:
        for key, part in zip((MODEL_KEY, BASE_KEY), verdict.plan.source.parts, strict=False):
            _compare_model(key, part, getattr(expected, key.name), request, verdict)
    return _without_unread_text(verdict, request)


def _without_unread_text(verdict: Verdict, request: Request) -> Verdict:
    """A recipe may name a calibration file that its scheme has no use for, and that a colleague then need not have."""
    if verdict.plan and not verdict.plan.needs_calibration and _CALIBRATION not in request.overridden:
        verdict.mistakes = _not_of_calibration(verdict)
    return verdict


def _not_of_calibration(verdict: Verdict) -> list[Problem]:
    return [problem for problem in verdict.mistakes if problem.where != _CALIBRATION]


def _compare_file(key: PathKey, name: str, wanted: str, request: Request, found: Verdict) -> None:
    """Compares a text. Of a model, this only checks that it is there."""
    path = absolute(name)
    if wanted == UNKNOWN:
        _refuse_unless_chosen(key, path.name, request, found)
    elif not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        if not _is_chosen(key, request) and name.startswith((".", "/", "~")):
            message = f"The recipe was made with the local {key.title} {path.name}, and there is none at {path}."
            fix = f"Put a copy there, or say where yours is with {key.override}=PATH."
            found.mistakes.append(Problem(key.override, message, fix))
    elif not key.is_model and not name.isalpha():
        # Whoever reads the text reports why it cannot be read.
        with suppress(OSError):
            if content_digest(path) != wanted:
                _note_difference(key, str(path), request, found)


def _compare_model(key: PathKey, model: Checkpoint, wanted: str | None, request: Request, found: Verdict) -> None:
    """The first time, this reads all files of a local model."""
    if wanted is None or not Path(model.name).is_absolute():
        return
    if wanted == UNKNOWN:
        _refuse_unless_chosen(key, Path(model.name).name, request, found)
    elif model_digest(checksums(model)) != wanted:
        _note_difference(key, model.name, request, found)


def _refuse_unless_chosen(key: PathKey, name: str, request: Request, found: Verdict) -> None:
    if not _is_chosen(key, request):
        message = f"This recipe is from the hub, and names the local {key.title} {name} with no digest."
        found.mistakes.append(Problem(key.override, message, f"To let it read one of yours, add {key.override}=PATH."))


def _note_difference(key: PathKey, path: str, request: Request, found: Verdict) -> None:
    message = f"{path} is not the {key.title} that the recipe was made with: its digest differs."
    if _is_chosen(key, request):
        found.warnings.append(f"{message} It is used, since the command names it.")
    else:
        fix = f"Name the original with {key.override}=PATH. To use this one on purpose, name it in the same way."
        found.mistakes.append(Problem(key.override, message, fix))


def _compare_tasks(request: Request, expected: Digests, found: Verdict) -> None:
    names = [name for name in request.recipe.evaluation.tasks if name in expected.tasks]
    # The plan itself reports a task_dir that is no folder.
    if not names or (request.task_dir and not absolute(request.task_dir).is_dir()):
        return
    present = _own_tasks(request)
    missing = [name for name in names if name not in present]
    if missing:
        message = f"The recipe was made with its author's own task {some(missing)}, which no task_dir here defines."
        fix = f"Read its files, since a task may run code, and add task_dir=FOLDER. Or leave tasks out: '{_TASKS}=[]'."
        found.mistakes.append(Problem("task_dir", message, fix))
    for name in changed_tasks(request, expected):
        folder = absolute(str(request.task_dir))
        message = (
            f"{name} in {folder} is not the task that the recipe was made with: its settings, code or data differ."
        )
        if _TASKS in request.overridden:
            found.warnings.append(f"{message} It is used, since the command names it.")
        else:
            listed = ",".join(request.recipe.evaluation.tasks)
            fix = f"Name the original's folder with task_dir=. To use this one on purpose, add '{_TASKS}=[{listed}]'."
            found.mistakes.append(Problem("task_dir", message, fix))


def _own_tasks(request: Request) -> dict[str, str]:
    if request.task_dir and request.recipe.evaluation.tasks:
        with suppress(OSError):
            return task_digests(absolute(request.task_dir), request.recipe.evaluation.tasks)
    return {}


def _is_chosen(key: PathKey, request: Request) -> bool:
    """Whether the command line gives this key its value."""
    if key == MODEL_KEY:
        return request.model is not None or "recipe.model" in request.overridden
    return key.override in request.overridden


def with_base_of_a_copy(request: Request) -> Request:
    """Returns the request with its dropped base again, if its model has the digest of that base's adapter."""
    base = request.dropped_base
    if base is None or not _is_a_copy(request.recipe, base):
        return request
    recipe = request.recipe
    if recipe.base_revision or "recipe.base_revision" in request.overridden:
        base = replace(base, revision=recipe.base_revision)
    keys: dict[str, object] = {"base_model": base.name, "base_revision": base.revision}
    if recipe.digests is not None:
        keys["digests"] = recipe.digests.model_copy(update={"base_model": base.digest})
    return with_recipe(request, **keys).model_copy(update={"dropped_base": None})


def dropped_base_warning(base: Base, source: Checkpoint) -> str:
    """Says that the recipe's base is not used for this source, and which one is."""
    values = {"base_model": base.name, "base_revision": base.revision}
    words = " ".join(f"recipe.{key}={value}" for key, value in values.items() if value)
    start = f"The recipe's base ({words}) is for another adapter, so it is not used."
    if source.merge is None:
        return f"{start} {source.name} is a whole model, and needs none."
    return (
        f"{start} {source.name} is merged into {source.merge.base.name}, which it names itself. "
        "To use the recipe's base, add those words to the command."
    )


def _is_a_copy(recipe: Recipe, base: Base) -> bool:
    if not base.adapter_digest or not recipe.model or is_hub_id(recipe.model):
        return False
    # The plan itself reports a model that cannot be read.
    with suppress(RequestError):
        model = open_as_stored(recipe.model)
        return model.is_adapter and model_digest(checksums(model)) == base.adapter_digest
    return False
