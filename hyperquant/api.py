"""The main job, its plan and verification as Python functions."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hyperquant.config import gpu_profiles, recipes
from hyperquant.config.compose import request_from
from hyperquant.config.overrides import CONFIG_DIR
from hyperquant.config.schema import Recipe, Request
from hyperquant.core.conf import names_in
from hyperquant.core.errors import Problem, RequestError, suggest
from hyperquant.core.locations import absolute
from hyperquant.core.private import all_without_folders
from hyperquant.core.process import callers_state
from hyperquant.core.progress import Progress
from hyperquant.core.result import Result, Size
from hyperquant.formats.findings import CheckReport
from hyperquant.jobs.check import check_checkpoint, checkpoint_folder
from hyperquant.jobs.preview import preview
from hyperquant.jobs.start import run_job
from hyperquant.model.locate import open_model
from hyperquant.report.plan import plan_as_json

_Path = str | os.PathLike[str]
_Recipe = _Path | Mapping[str, Any]

# Hydra, Quark and the log all work on state that the whole process shares.
_ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True)
class Verdict:
    """What `plan` found. It is true, in an `if`, when the job is supported."""

    supported: bool
    reasons: tuple[Problem, ...]
    """Why it is not supported."""
    size: Size
    """The bytes of the source and of the export. Both are None if planning did not get that far."""
    warnings: tuple[str, ...]
    details: dict[str, Any] = field(repr=False)
    """All that `hyperquant plan --json` prints, such as the layers' schemes and the fit."""

    def __bool__(self) -> bool:
        return self.supported


def run(
    recipe: _Recipe,
    gpu: str,
    *,
    model: _Path | None = None,
    output_dir: _Path | None = None,
    overrides: Sequence[str] = (),
    config_dir: _Path | None = None,
) -> Result:
    """Quantize, verify and measure a model, as the `hyperquant` command does.

    `recipe` is a name, a path, or a dict of the keys that a recipe's file would hold.
    `overrides` are the command's other KEY=VALUE words, such as "tp=2" or "recipe.kv_cache=null".
    `config_dir` is a folder of your own GPU profiles and recipes, as for --config-dir.
    Raises RequestError where the command exits with 2, and RunError where it exits with 3.
    A missed accuracy gate is no error: the result's status is then "gate_missed".
    Calls from several threads take turns.
    """
    named = {"gpu": gpu, "model": model, "output_dir": output_dir, CONFIG_DIR: config_dir}
    with _ONE_AT_A_TIME, callers_state():
        return run_job(_request(recipe, named, overrides), Progress())


def plan(
    recipe: _Recipe,
    gpu: str,
    *,
    model: _Path | None = None,
    overrides: Sequence[str] = (),
    config_dir: _Path | None = None,
) -> Verdict:
    """Say whether `run` would take the same arguments, and how large the export would be, as `hyperquant plan` does.

    It reads no weights, writes no run and imports no torch. Arguments that name nothing, such as an unknown recipe,
    GPU or key, raise RequestError. All else that speaks against the job is in the verdict's `reasons`.
    """
    named = {"gpu": gpu, "model": model, CONFIG_DIR: config_dir}
    with _ONE_AT_A_TIME, callers_state():
        found, needs = preview(_request(recipe, named, overrides))
        details = all_without_folders(plan_as_json(found, needs))
    warnings = (*found.warnings, *map(str, needs.warnings if needs else ()))
    return Verdict(details["supported"], tuple(found.reasons), Size(**details["size"]), warnings, details)


def verify(
    folder: _Path,
    source: _Path | None = None,
    *,
    recipe: _Recipe | None = None,
    revision: str | None = None,
    base_model: _Path | None = None,
    base_revision: str | None = None,
    engine: str = "vllm",
    gpu: str | None = None,
    tp: int = 1,
    config_dir: _Path | None = None,
) -> CheckReport:
    """Check a checkpoint, or the one in a run's folder, as `hyperquant verify` does, and return the findings.

    `source` is the model that it was made from. If that is an adapter, `base_model` may name its base.
    Without a source, `recipe` gives the model, the base and their revisions, where no argument does.
    Faults raise nothing: they are in the report. Raises RequestError if nothing could be checked.
    """
    if engine.lower() not in names_in("engines"):
        raise RequestError(Problem("engine", f"There is no engine '{engine}'.", suggest(engine, names_in("engines"))))
    if not isinstance(tp, int) or not 1 <= tp <= 1024:
        raise RequestError(Problem("tp", f"It cannot be {tp!r}.", "Give the number of GPUs that will serve the model."))
    with _ONE_AT_A_TIME, callers_state():
        own_files = gpu_profiles.config_folder(config_dir)
        profile = None
        if gpu is not None:
            profile = gpu_profiles.load(gpu, own_files)
        written = Recipe()
        if recipe is not None:
            keys, problems = recipes.load(_name_or_keys(recipe), own_files)
            if problems:
                raise RequestError(*problems)
            if source is None:
                written = Recipe(**keys)
        checkpoint = checkpoint_folder(absolute(os.fspath(folder)))
        name = source or written.model
        opened = None
        if name:
            base = written.base_model
            if base_model is None:
                base_revision = base_revision or written.base_revision
            else:
                base = os.fspath(base_model)
            opened = open_model(os.fspath(name), revision or written.revision, base, base_revision)
        report = check_checkpoint(checkpoint, opened, engine.lower(), tp, profile)
    if recipe is None:
        return report
    return replace(report, not_checked=(*report.not_checked, "that the recipe's schemes and algorithms made it"))


def _request(recipe: _Recipe | None, named: dict[str, _Path | None], overrides: Sequence[str]) -> Request:
    if isinstance(overrides, str | Mapping):
        raise RequestError(Problem("overrides", "It should be a list of words.", 'Write it as in ["tp=2"].'))
    words = [f"{key}={os.fspath(value)}" for key, value in named.items() if value is not None]
    if isinstance(recipe, Mapping):
        return request_from([*words, *overrides], recipe_keys=recipe)
    if recipe is not None:
        words.insert(0, f"recipe={_name_or_keys(recipe)}")
    return request_from([*words, *overrides])


def _name_or_keys(recipe: _Recipe) -> str | Mapping[str, Any]:
    if isinstance(recipe, Mapping):
        return recipe
    if not isinstance(recipe, str | os.PathLike):
        raise RequestError(Problem("recipe", f"It is a {type(recipe).__name__}.", "Give a name, a path or a dict."))
    return os.fspath(recipe)
