"""Runs what a sweep still lacks, and gathers all of its results."""

import json
import signal
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock

from hyperquant.config import overrides
from hyperquant.core.console import console
from hyperquant.core.errors import HyperquantError, Problem, RequestError, RunError, some
from hyperquant.core.files import write_whole
from hyperquant.core.locations import absolute
from hyperquant.core.private import for_sharing, without_folders
from hyperquant.core.progress import Progress
from hyperquant.core.result import Result
from hyperquant.core.run_files import REPORT, read_result
from hyperquant.jobs.folder import RunFolder, explaining_os_errors, fresh_path
from hyperquant.jobs.job import Job
from hyperquant.jobs.migration import migrated_key
from hyperquant.jobs.planner import judge
from hyperquant.jobs.provenance import changed_in_export, export_key
from hyperquant.jobs.saved_recipe import SavedRecipe
from hyperquant.jobs.start import run_job
from hyperquant.jobs.sweep.grid import SweepJob, as_words, expand
from hyperquant.jobs.sweep.launch import Child, Launcher
from hyperquant.jobs.sweep.sharing import reuse_export
from hyperquant.planning.inputs import changed_tasks
from hyperquant.planning.plan import Plan
from hyperquant.planning.source import OpenModels
from hyperquant.report.comparison import Row, compare
from hyperquant.report.page import comparison_page
from hyperquant.report.terminal import show_problems
from hyperquant.serve.bench import Benchmark

_RECORDS = ".sweep"
"""The folder in which a sweep notes what it has done, so that running it again does only what is missing."""
_SERVING_KEYS = ("engine_path", "engine_args", "llamacpp_dir", "trust_remote_code", "quote_text")
_URL_KEYS = ("source_url", "export_url")
_FINISHED_CODES = (0, 4)
"""The exit codes of a job that ran to its end: it is done, or it missed its gate."""


class _Run:
    """A sweep job as far as it has come. It is over once it has a result."""

    def __init__(self, job: SweepJob, sweeps_folder: Path, models: OpenModels) -> None:
        self.name, self.values = job.name, job.values
        self.folder = RunFolder(sweeps_folder / job.name)
        self.request = job.request.model_copy(update={"output_dir": str(self.folder.path)})
        self.verdict = judge(self.request, models)
        self.key_file = sweeps_folder / _RECORDS / f"{job.name}.json"
        """It holds the key that the job's export is made with."""
        self.benchmark_file = self.key_file.with_suffix(".bench")
        """It holds the overrides that the job's benchmark last ran with."""
        self.result: Result | None = None
        self.exit_code = 0

    @property
    def plan(self) -> Plan:
        """The plan of a job that can run."""
        assert self.verdict.plan is not None
        return self.verdict.plan

    @property
    def bench_words(self) -> list[str]:
        """Those of the job's overrides that concern its benchmark."""
        return [word for word in as_words(self.values) if word.startswith(("bench.", *_SERVING_KEYS, *_URL_KEYS))]

    def save_key(self) -> None:
        """Stores the key of the plan's export."""
        write_whole(self.key_file, json.dumps(export_key(self.plan)))

    def finish(self, result: Result) -> None:
        """Ends the job with this result, and stores the key of its export."""
        self.result = for_sharing(result, self.request.quote_text)
        self.exit_code = result.exit_code
        if self.verdict.plan and result.status != "skipped":
            self.save_key()

    def fail(self, cause: str, exit_code: int = RunError.exit_code) -> None:
        """Ends the job as failed, and records why in its folder unless the job has done so itself."""
        job = Job(self.request, self.folder, Progress())
        job.note(error=cause)
        has_own_record = False
        with suppress(RequestError):
            recorded = read_result(self.folder.path)
            if recorded.error == without_folders(cause):
                has_own_record = True
                job.result = recorded
        # This writes nothing over the job's own record, a model, or the user's files.
        with suppress(RequestError, OSError), self.folder.claimed(self.request):
            if not has_own_record:
                job.record()
        self.result = for_sharing(job.result, self.request.quote_text)
        self.exit_code = exit_code

    def share_export_of(self, leader: "_Run", is_measured: bool) -> None:
        """Gives the job the leader's export. That ends the job, if the leader's measurements hold for it too."""
        assert leader.result is not None
        if leader.result.status == "failed":
            self.fail(f"It shares the export of {leader.name}, which failed.", leader.exit_code)
            return
        try:
            result = reuse_export(self.verdict, leader.folder, leader.verdict.warnings, is_measured)
        except OSError as error:
            self.fail(f"The export of {leader.name} could not be shared: {error}.")
            return
        if is_measured:
            self.finish(result)
        else:
            self.save_key()


class Sweep:
    """Every combination of some overrides, each run in a folder of its own under `folder`."""

    def __init__(self, words: list[str]) -> None:
        """Checks the overrides in `words`, and starts nothing."""
        values, problems = overrides.split(words)
        if problems:
            raise RequestError(*problems)
        output_dir = overrides.unquote(values.pop("output_dir", "null"))
        if output_dir == "null":
            self.folder = fresh_path("sweep")
        else:
            self.folder = absolute(output_dir)
        self.report = self.folder / REPORT
        self._records = self.folder / _RECORDS

        launcher_settings = {key: values.pop(key) for key in list(values) if key.startswith("hydra")}
        self._jobs = expand(values | {"on_unsupported": "skip"})
        self._launcher = Launcher(launcher_settings, self._records)

    def run(self) -> tuple[list[Row], int]:
        """Runs the unfinished jobs and writes the report. Returns a row for each job, and the highest exit code."""
        with explaining_os_errors(self.folder):
            self._require_usable_folder()
            self._records.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self._records / "lock", timeout=0).acquire()
        with lock:
            models = OpenModels()
            runs = [_Run(job, self.folder, models) for job in self._jobs]
            groups = self._group_by_export(runs)
            self._make_exports(groups)
            # Only once every model is made, so that no timing shares the machine with a job.
            self._benchmark([run for run in chain(*groups) if _needs_benchmark(run)])
            rows = compare({run.folder.path: run.result for run in runs if run.result})
            write_whole(self.report, comparison_page(rows))
        return rows, max(run.exit_code for run in runs)

    def _require_usable_folder(self) -> None:
        if not self.folder.exists():
            return
        names = sorted(path.name for path in self.folder.iterdir())
        if not names or _RECORDS in names:
            return
        if REPORT in names:
            message = f"{self.folder} holds a {REPORT} that no sweep has written, and this one would replace."
            raise RequestError(Problem("output_dir", message, "Choose another folder, or move that out of the way."))
        if not self._jobs[0].request.overwrite:
            message = f"{self.folder} holds {some(names)}, and no sweep."
            raise RequestError(Problem("output_dir", message, "Choose another folder, or add overwrite=true."))

    def _group_by_export(self, runs: list[_Run]) -> list[list[_Run]]:
        """Ends the jobs that cannot run, and returns the others in groups that can share one export."""
        groups = defaultdict(list)
        for run in runs:
            try:
                if run.verdict.reasons or run.verdict.plan is None:
                    # The job does no work: it records its skip, or raises its mistakes.
                    run.finish(run_job(run.request, Progress(), verdict=run.verdict))
                    continue
                if run.request.bench.enabled:
                    # This refuses a benchmark that cannot run, before any model is made.
                    Benchmark(run.request, run.plan.source)
                key = export_key(run.plan)
                _resume_or_reserve(run, key)
                # Jobs that differ only in their GPU have the same key. A search is never shared.
                search = run.name if run.request.recipe.goal else None
                groups[key, run.request.engine_path, run.request.llamacpp_dir, search].append(run)
            except HyperquantError as error:
                named = [replace(problem, where=f"{run.name}: {problem.where}") for problem in error.problems]
                show_problems(console(stderr=True), named)
                run.fail(str(error), error.exit_code)
        return list(groups.values())

    def _make_exports(self, groups: list[list[_Run]]) -> None:
        """Launches one job of each group, its leader, and then gives that job's export to the others."""
        leaders = list(map(_leader_of, groups))
        self._launch([leader for leader in leaders if leader.result is None])

        # An export is measured once for each way in which these GPUs' kernels round its activations.
        measured: dict[tuple[int, object], _Run] = {}
        unmeasured = []
        for number, (leader, group) in enumerate(zip(leaders, groups, strict=True)):
            for run in sorted((leader, *group), key=lambda run: run.result is None):
                if measured.setdefault((number, _kernels(run)), run) is run and run.result is None:
                    run.share_export_of(leader, is_measured=False)
                    unmeasured.append(run)
        self._launch([run for run in unmeasured if run.result is None])

        for number, group in enumerate(groups):
            for run in group:
                if run.result is None:
                    run.share_export_of(measured[number, _kernels(run)], is_measured=True)

    def _launch(self, runs: list[_Run]) -> None:
        """Runs these jobs, and ends each by its exit code, or by why the launcher lost it."""
        outcomes = self._launcher.launch(list(map(_child_for, runs)))
        for run, outcome in zip(runs, outcomes, strict=True):
            if outcome in _FINISHED_CODES:
                run.finish(read_result(run.folder.path))
            elif outcome == RequestError.exit_code:
                run.fail(_cause_of_failure(run, outcome), RequestError.exit_code)
            else:
                run.fail(_cause_of_failure(run, outcome))

    def _benchmark(self, runs: list[_Run]) -> None:
        children = [Child(run.name, ["bench", str(run.folder.path), *run.bench_words]) for run in runs]
        for run, outcome in zip(runs, self._launcher.launch_alone(children), strict=True):
            assert run.result is not None
            if outcome == 0:
                run.result = read_result(run.folder.path)
                write_whole(run.benchmark_file, json.dumps(run.bench_words))
            else:
                run.result = run.result.model_copy(update={"error": "Its benchmark failed; its log has the details."})
                run.exit_code = max(run.exit_code, RunError.exit_code)


def _resume_or_reserve(run: _Run, key: str) -> None:
    """Takes the job's earlier result if its export has this key. Otherwise its folder must be free."""
    if run.folder.model.exists() and migrated_key(_stored_in(run.key_file), run.folder.path, run.plan) == key:
        with suppress(RequestError):
            earlier = read_result(run.folder.path)
            if earlier.status in ("done", "gate_missed") and not _has_outdated_scores(run):
                changed = changed_in_export(earlier, run.folder.model)
                run.finish(earlier.model_copy(update={"changed_since_verified": changed}))
        return
    RunFolder.for_request(run.request)  # Raises if the folder may not be used.
    if run.folder.model.exists():
        # With overwrite=true the earlier model stays until the new one is verified, so the key must wait too.
        run.key_file.unlink(missing_ok=True)
    else:
        run.save_key()


def _child_for(run: _Run) -> Child:
    """Returns the command that finishes the job: all of it, or only its evaluation if the model is there."""
    if run.folder.model.exists() and run.key_file.exists():
        values = {key: value for key, value in run.values.items() if key in ("task_dir", *_SERVING_KEYS)}
        return Child(run.name, ["evaluate", str(run.folder.path), *as_words(values)])
    words = [*as_words(run.values), f"output_dir={run.folder.path}", f"overwrite={run.request.overwrite}"]
    if run.request.bench.enabled:
        words += ["bench.enabled=false", *(f"{key}=null" for key in _URL_KEYS)]
    return Child(run.name, words)


def _needs_benchmark(run: _Run) -> bool:
    """Whether the job has finished, asks for a benchmark, and has no timing with its present settings."""
    if not run.request.bench.enabled or run.exit_code not in _FINISHED_CODES:
        return False
    return run.result is None or run.result.speed is None or _stored_in(run.benchmark_file) != run.bench_words


def _stored_in(record: Path) -> Any:
    return json.loads(record.read_bytes()) if record.exists() else None


def _kernels(run: _Run) -> tuple[str | None, ...]:
    """How the job's GPU rounds the activations of each of its schemes."""
    return tuple(run.plan.inputs_as(scheme, kind) for scheme, kind in sorted(run.plan.selection.used_schemes))


def _leader_of(group: list[_Run]) -> _Run:
    """Returns the job whose export the group shares: one that has a model already, or else the first."""
    return next((run for run in group if run.folder.model.exists()), group[0])


def _has_outdated_scores(run: _Run) -> bool:
    """A task's data is in no key. If it has changed, the job keeps its model and is scored again."""
    if not run.request.task_dir:
        return False
    return bool(changed_tasks(run.request, SavedRecipe.read(run.folder.path).recipe.digests))


def _cause_of_failure(run: _Run, outcome: int | str) -> str:
    if isinstance(outcome, str):
        return f"The launcher lost the job: {outcome}."
    if outcome < 0:
        return f"The job was killed by {signal.Signals(-outcome).name}, as happens when memory runs out."
    with suppress(RequestError):
        recorded = read_result(run.folder.path).error
        if recorded:
            return recorded
    return f"The job ended with code {outcome}; its messages are above."
