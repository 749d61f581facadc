"""What a sweep notes in its `.sweep` folder, so that running it again does only what is missing."""

import json
from pathlib import Path

from hyperquant.core.files import write_whole
from hyperquant.jobs.migration import migrated_key
from hyperquant.jobs.provenance import export_key
from hyperquant.planning.plan import Plan

RECORDS_FOLDER = ".sweep"


class Records:
    """For each job, by its name: the key of its export, and the overrides that its benchmark ran with."""

    def __init__(self, sweep_folder: Path) -> None:
        self.path = sweep_folder / RECORDS_FOLDER

    def has_key(self, name: str) -> bool:
        """Returns whether any key is stored for the job."""
        return self._key_file(name).exists()

    def key_matches(self, name: str, plan: Plan) -> bool:
        """Returns whether the job's stored key is this plan's."""
        file = self._key_file(name)
        stored = json.loads(file.read_bytes()) if file.exists() else None
        return migrated_key(stored, self.path.with_name(name), plan) == export_key(plan)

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


def _holds(file: Path, value: object) -> bool:
    return file.exists() and bool(json.loads(file.read_bytes()) == value)
