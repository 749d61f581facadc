"""What may be asked of a format. Only `export_bytes` has no default."""

import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hyperquant.config.catalog import Engine, Gpu
from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem
from hyperquant.core.progress import Progress
from hyperquant.formats.findings import CheckReport
from hyperquant.formats.summary import Summary
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.planning.plan import FormatRules, Plan

if TYPE_CHECKING:
    from hyperquant.formats.checks.contents import ExportContents
    from hyperquant.formats.exporter import Exporter
    from hyperquant.runtime.context import JobContext


class Format(FormatRules):
    """A format's rules for the plan, and its part in each command. Whatever needs torch is imported when called."""

    def exporter(self, context: "JobContext", plan: Plan) -> "Exporter":
        """What writes, verifies and runs this plan's export: the class EXPORTER in exporter.py of its folder."""
        exporter: Exporter = import_module(f"{self.__module__}.exporter").EXPORTER(context, plan)
        return exporter

    def describe(self, model: str) -> Summary | None:
        """For `hyperquant inspect`: the summary of this path or hub id, or None if it is not in this format."""
        return None

    def check(
        self, folder: Path, source: Checkpoint | None, engine: Engine, tp: int, gpu: Gpu | None
    ) -> CheckReport | None:
        """For `hyperquant verify`: the faults of a checkpoint made by anyone, or None if it is not in this format."""
        return None

    def contents(self, export: Checkpoint, source: Checkpoint) -> "ExportContents | None":
        """For `hyperquant evaluate`: the layers of a checkpoint made by anyone, or None if it is not in this format.

        Raises RequestError if it uses a part of the format that cannot be run.
        """
        return None

    def misread_layers(self, folder: Path, engine: Engine) -> list[Problem]:
        """The layers of an export that the engine would load otherwise than they are stored. Only headers are read."""
        return []

    def set_up(self, progress: Progress) -> list[Path]:
        """For an engine that `has_setup`: installs its programs, and returns where they are."""
        raise NotImplementedError

    def find_program(self, name: str, llamacpp_dir: str | None) -> Path | None:
        """Where the program of one of its engines is, or None if it is not installed."""
        found = shutil.which(name)
        return Path(found) if found else None

    def source_converter(self, request: Request) -> Callable[[Checkpoint, Path], Path] | None:
        """If its engines cannot serve safetensors: a function that writes a source into a folder, and returns the file.

        Raises RequestError if the converter is not installed.
        """
        return None

    def run_source(self, plan: Plan, context: int, generates: bool) -> AbstractContextManager[Any]:
        """For a format that `reads_files`: starts the plan's source, as RunSource in runtime/sampling.py describes."""
        raise NotImplementedError
