"""What a sweep notes in its `.sweep` folder, so that running it again does only what is missing."""

import json
from pathlib import Path

from hyperquant.core import cache
from hyperquant.core.files import write_whole
from hyperquant.core.locations import absolute
from hyperquant.model.identity import identity
from hyperquant.planning.plan import Plan

RECORDS_FOLDER = ".sweep"


class Records:
    """For each job, by its name: the key of its export, and the overrides that its benchmark ran with."""

    def __init__(self, sweep_folder: Path) -> None:
        self.path = sweep_folder / RECORDS_FOLDER

    def has_key(self, name: str) -> bool:
        """Returns whether any key is stored for the job."""
        return self._key_file(name).exists()

    def key_matches(self, name: str, key: str) -> bool:
        """Returns whether the job's stored key is `key`."""
        return _holds(self._key_file(name), key)

    def save_key(self, name: str, key: str) -> None:
        """Stores the key that the job's export is made with."""
        write_whole(self._key_file(name), json.dumps(key))

    def forget_key(self, name: str) -> None:
        """Removes the job's key, if it has one."""
        self._key_file(name).unlink(missing_ok=True)

    def benchmark_matches(self, name: str, words: list[str]) -> bool:
        """Returns whether the job's last benchmark ran with these overrides."""
        return _holds(self._benchmark_file(name), words)

    def save_benchmark(self, name: str, words: list[str]) -> None:
        """Stores the overrides that the job's benchmark ran with."""
        write_whole(self._benchmark_file(name), json.dumps(words))

    def _key_file(self, name: str) -> Path:
        return self.path / f"{name}.json"

    def _benchmark_file(self, name: str) -> Path:
        return self.path / f"{name}.bench"


def export_key(plan: Plan) -> str:
    """Returns a digest of all that the plan's export and its measurements depend on."""
    request = plan.request
    if plan.choices:
        request = plan.choices.request
    recipe = request.recipe

    file_digests = []
    for text in (recipe.calibration.dataset, recipe.evaluation.text, recipe.evaluation.perplexity):
        if text and Path(text).is_absolute():
            file_digests.append(cache.file_digest(Path(text)))
    if request.task_dir and recipe.evaluation.tasks:
        file_digests += cache.task_digests(absolute(request.task_dir))

    settings = [recipe.model_dump(mode="json"), request.engine, request.tp, request.engine_args]
    if recipe.goal:
        # What meets a goal depends on the GPU.
        settings += [request.gpu.model_dump(mode="json"), request.context, request.allow_emulated]
    return cache.digest([settings, identity(plan.source), file_digests])


def _holds(file: Path, value: object) -> bool:
    return file.exists() and bool(json.loads(file.read_bytes()) == value)
