"""Runs what a sweep still lacks, and gathers all of its results."""

import signal
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from filelock import FileLock
from rich.console import Console

from hyperquant.config import overrides
from hyperquant.config.schema import Request
from hyperquant.core.errors import HyperquantError, Problem, RequestError, RunError, some
from hyperquant.core.files import write_whole
from hyperquant.core.locations import absolute
from hyperquant.core.private import for_sharing, without_folders
from hyperquant.core.progress import Progress
from hyperquant.core.result import Result
from hyperquant.core.run_files import REPORT, read_result
from hyperquant.jobs.folder import RunFolder, explaining_os_errors, fresh_path
from hyperquant.jobs.job import Job
from hyperquant.jobs.planner import judge
from hyperquant.jobs.provenance import changed_in_export, export_key
from hyperquant.jobs.saved_recipe import SavedRecipe
from hyperquant.jobs.start import run_job
from hyperquant.jobs.sweep.child import Child
from hyperquant.jobs.sweep.grid import SweepJob, expand
from hyperquant.jobs.sweep.launch import Launcher
from hyperquant.jobs.sweep.records import RECORDS_FOLDER, Records
from hyperquant.jobs.sweep.sharing import reuse_export
from hyperquant.planning.inputs import changed_tasks
from hyperquant.planning.plan import Plan
from hyperquant.planning.source import OpenModels
from hyperquant.planning.verdict import Verdict
from hyperquant.report.comparison import Row, compare
from hyperquant.report.page import comparison_page
from hyperquant.report.terminal import show_problems
from hyperquant.serve.bench import Benchmark

_SERVING_KEYS = ("engine_path", "engine_args", "llamacpp_dir", "trust_remote_code", "quote_text")
_URL_KEYS = ("source_url", "export_url")
_FINISHED_CODES = (0, 4)
"""The exit codes of a job that ran to its end: it is done, or it missed its gate."""


@dataclass
class _Run:
    """A sweep job as far as it has come. It is over once it has a result."""

    job: SweepJob
    request: Request
    verdict: Verdict
    folder: RunFolder
    result: Result | None = None
    exit_code: int = 0


class Sweep:
    """Every combination of some overrides, each run in a folder of its own under `folder`."""

    def __init__(self, words: list[str], out: Console) -> None:
        """Checks the overrides in `words`, and starts nothing. Progress and problems will go to `out`."""
        values, problems = overrides.split(words)
        if problems:
            raise RequestError(*problems)
        output_dir = overrides.unquote(values.pop("output_dir", "null"))
        if output_dir == "null":
            self.folder = fresh_path("sweep")
        else:
            self.folder = absolute(output_dir)
        self.report = self.folder / REPORT
        self._records = Records(self.folder)
        self._models = OpenModels()
        self._out = out

        launcher_settings = {}
        for key in list(values):
            if key.startswith("hydra"):
                launcher_settings[key] = values.pop(key)
        self._jobs = expand(values | {"on_unsupported": "skip"})
        self._launcher = Launcher(launcher_settings, self._records.path)

    def run(self) -> tuple[list[Row], int]:
        """Runs the unfinished jobs and writes the report. Returns a row for each job, and the highest exit code."""
        with explaining_os_errors(self.folder):
            self._require_usable_folder()
            self._records.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self._records.path / "lock", timeout=0).acquire()
        with lock:
            runs = [self._plan(job) for job in self._jobs]
            groups = self._group_by_export(runs)
            self._make_exports(groups)
            # Only once every model is made, so that no timing shares the machine with a job.
            self._benchmark(groups)
            rows = self._write_report(runs)
        return rows, max(run.exit_code for run in runs)

    def _require_usable_folder(self) -> None:
        if not self.folder.exists():
            return
        names = sorted(path.name for path in self.folder.iterdir())
        if not names or RECORDS_FOLDER in names:
            return
        if REPORT in names:
            message = f"{self.folder} holds a {REPORT} that no sweep has written, and this one would replace."
            raise RequestError(Problem("output_dir", message, "Choose another folder, or move that out of the way."))
        if not self._jobs[0].request.overwrite:
            message = f"{self.folder} holds {some(names)}, and no sweep."
            raise RequestError(Problem("output_dir", message, "Choose another folder, or add overwrite=true."))

    def _plan(self, job: SweepJob) -> _Run:
        path = self.folder / job.name
        request = job.request.model_copy(update={"output_dir": str(path)})
        return _Run(job, request, judge(request, self._models), RunFolder(path))

    def _group_by_export(self, runs: list[_Run]) -> list[list[_Run]]:
        """Ends the jobs that cannot run, and returns the others in groups that can share one export."""
        groups = defaultdict(list)
        for run in runs:
            try:
                if run.verdict.reasons or run.verdict.plan is None:
                    # The job does no work: it records its skip, or raises its mistakes.
                    self._finish(run, run_job(run.request, Progress(self._out), verdict=run.verdict))
                    continue
                if run.request.bench.enabled:
                    # This refuses a benchmark that cannot run, before any model is made.
                    Benchmark(run.request, run.verdict.plan.source)
                key = export_key(run.verdict.plan)
                self._resume_or_reserve(run, run.verdict.plan)
                groups[_group_key(run, key)].append(run)
            except HyperquantError as error:
                self._show_error(run, error)
                self._fail(run, str(error), error.exit_code)
        return list(groups.values())

    def _resume_or_reserve(self, run: _Run, plan: Plan) -> None:
        """Takes the job's earlier result if it was made by this plan. Otherwise its folder must be free."""
        name = run.job.name
        if run.folder.model.exists() and self._records.key_matches(name, plan):
            with suppress(RequestError):
                earlier = read_result(run.folder.path)
                if earlier.status in ("done", "gate_missed") and not _has_outdated_scores(run):
                    changed = changed_in_export(earlier, run.folder.model)
                    self._finish(run, earlier.model_copy(update={"changed_since_verified": changed}))
            return
        RunFolder.for_request(run.request)  # Raises if the folder may not be used.
        if run.folder.model.exists():
            # With overwrite=true the earlier model stays until the new one is verified, so the key must wait too.
            self._records.forget_key(name)
        else:
            self._records.save_key(name, export_key(plan))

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
                    self._share_export(run, leader, is_measured=False)
                    unmeasured.append(run)
        self._launch([run for run in unmeasured if run.result is None])

        for number, group in enumerate(groups):
            for run in group:
                if run.result is None:
                    self._share_export(run, measured[number, _kernels(run)], is_measured=True)

    def _launch(self, runs: list[_Run]) -> None:
        outcomes = self._launcher.launch(list(map(self._child_for, runs)))
        for run, outcome in zip(runs, outcomes, strict=True):
            self._collect(run, outcome)

    def _child_for(self, run: _Run) -> Child:
        """Returns the command that finishes the job: all of it, or only its evaluation if the model is there."""
        name = run.job.name
        if run.folder.model.exists() and self._records.has_key(name):
            words = ["evaluate", str(run.folder.path)]
            for key, value in run.job.values.items():
                if key in ("task_dir", *_SERVING_KEYS):
                    words.append(f"{key}={value}")
            return Child(name, words)

        words = [*run.job.words, f"output_dir={run.folder.path}", f"overwrite={run.request.overwrite}"]
        if run.request.bench.enabled:
            words.append("bench.enabled=false")
            for key in _URL_KEYS:
                words.append(f"{key}=null")
        return Child(name, words)

    def _collect(self, run: _Run, outcome: int | str) -> None:
        """Ends a launched job, given its exit code or why the launcher lost it."""
        if outcome in _FINISHED_CODES:
            self._finish(run, read_result(run.folder.path))
        elif outcome == RequestError.exit_code:
            self._fail(run, _cause_of_failure(run, outcome), RequestError.exit_code)
        else:
            self._fail(run, _cause_of_failure(run, outcome), RunError.exit_code)

    def _share_export(self, run: _Run, leader: _Run, is_measured: bool) -> None:
        """Gives the job the leader's export. That ends the job, if the leader's measurements hold for it too."""
        assert leader.result is not None
        assert run.verdict.plan is not None
        if leader.result.status == "failed":
            self._fail(run, f"It shares the export of {leader.job.name}, which failed.", leader.exit_code)
            return
        try:
            result = reuse_export(run.verdict, leader.folder, leader.verdict.warnings, Progress(self._out), is_measured)
        except OSError as error:
            self._fail(run, f"The export of {leader.job.name} could not be shared: {error}.", RunError.exit_code)
            return
        self._records.save_key(run.job.name, export_key(run.verdict.plan))
        if is_measured:
            self._finish(run, result)

    def _benchmark(self, groups: list[list[_Run]]) -> None:
        """Times each finished job that asks for it and has no timing with its present settings."""
        waiting = []
        children = []
        for group in groups:
            for run in group:
                if self._needs_benchmark(run):
                    waiting.append(run)
                    children.append(Child(run.job.name, ["bench", str(run.folder.path), *_bench_words(run.job)]))

        outcomes = self._launcher.launch_alone(children)
        for run, outcome in zip(waiting, outcomes, strict=True):
            assert run.result is not None
            if outcome == 0:
                run.result = read_result(run.folder.path)
                self._records.save_benchmark(run.job.name, _bench_words(run.job))
            else:
                run.result = run.result.model_copy(update={"error": "Its benchmark failed; its log has the details."})
                run.exit_code = max(run.exit_code, RunError.exit_code)

    def _needs_benchmark(self, run: _Run) -> bool:
        if not run.request.bench.enabled or run.exit_code not in _FINISHED_CODES:
            return False
        if run.result is None or run.result.speed is None:
            return True
        return not self._records.benchmark_matches(run.job.name, _bench_words(run.job))

    def _write_report(self, runs: list[_Run]) -> list[Row]:
        results = {}
        for run in runs:
            if run.result:
                results[run.folder.path] = run.result
        rows = compare(results)
        write_whole(self.report, comparison_page(rows))
        return rows

    def _finish(self, run: _Run, result: Result) -> None:
        """Ends the job with this result, and stores the key of its export."""
        run.result = for_sharing(result, run.request.quote_text)
        run.exit_code = result.exit_code
        if run.verdict.plan and result.status != "skipped":
            self._records.save_key(run.job.name, export_key(run.verdict.plan))

    def _fail(self, run: _Run, cause: str, exit_code: int) -> None:
        """Ends the job as failed, and records why in its folder unless the job has done so itself."""
        job = Job(run.request, run.folder, Progress(self._out))
        job.note(error=cause)
        has_own_record = False
        with suppress(RequestError):
            recorded = read_result(run.folder.path)
            if recorded.error == without_folders(cause):
                has_own_record = True
                job.result = recorded
        # This writes nothing over the job's own record, a model, or the user's files.
        with suppress(RequestError, OSError), run.folder.claimed(run.request):
            if not has_own_record:
                job.record()
        run.result = for_sharing(job.result, run.request.quote_text)
        run.exit_code = exit_code

    def _show_error(self, run: _Run, error: HyperquantError) -> None:
        problems = []
        for problem in error.problems:
            problems.append(Problem(f"{run.job.name}: {problem.where}", problem.message, problem.fix))
        show_problems(self._out, problems)


def _group_key(run: _Run, key: str) -> tuple[object, ...]:
    """Jobs that differ only in their GPU have the same export key, and so share one export."""
    programs = (run.request.engine_path, run.request.llamacpp_dir)
    if run.request.recipe.goal:
        # A search is never shared.
        return key, programs, run.job.name
    return key, programs


def _kernels(run: _Run) -> tuple[str | None, ...]:
    """How the job's GPU rounds the activations of each of its schemes."""
    plan = run.verdict.plan
    assert plan is not None
    return tuple(plan.inputs_as(scheme, kind) for scheme, kind in sorted(plan.selection.used_schemes))


def _leader_of(group: list[_Run]) -> _Run:
    """Returns the job whose export the group shares: one that has a model already, or else the first."""
    for run in group:
        if run.folder.model.exists():
            return run
    return group[0]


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


def _bench_words(job: SweepJob) -> list[str]:
    """Returns those of the job's overrides that concern its benchmark."""
    words = []
    for word in job.words:
        if word.startswith(("bench.", *_SERVING_KEYS, *_URL_KEYS)):
            words.append(word)
    return words
