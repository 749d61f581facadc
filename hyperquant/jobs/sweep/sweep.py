"""Runs what a sweep still lacks, and gathers all of its results."""

import json
import signal
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from rich.console import Console

from hyperquant.config import overrides
from hyperquant.config.schema import Request
from hyperquant.core import cache
from hyperquant.core.errors import HyperquantError, Problem, RequestError, some
from hyperquant.core.files import write_whole
from hyperquant.core.locations import absolute
from hyperquant.core.progress import Progress
from hyperquant.core.result import Result
from hyperquant.core.run_files import REPORT, read_result
from hyperquant.jobs.folder import RunFolder, explaining_os_errors, fresh_path
from hyperquant.jobs.job import Job
from hyperquant.jobs.start import run_job
from hyperquant.jobs.sweep.child import Child
from hyperquant.jobs.sweep.grid import Cell, expand
from hyperquant.jobs.sweep.launch import Launcher
from hyperquant.jobs.sweep.sharing import adopt
from hyperquant.planning.plan import Plan
from hyperquant.planning.verdict import Verdict, judge
from hyperquant.report.comparison import Row, compare
from hyperquant.report.page import comparison_page
from hyperquant.report.terminal import show_problems
from hyperquant.serve.bench import Benchmark

_STATE = ".sweep"
_SERVING_KEYS = ("engine_path", "engine_args", "llamacpp_dir", "trust_remote_code")
_URL_KEYS = ("source_url", "export_url")


@dataclass
class _Run:
    cell: Cell
    request: Request
    verdict: Verdict
    folder: RunFolder
    result: Result | None = None
    exit_code: int = 0


class Sweep:
    def __init__(self, words: list[str], out: Console) -> None:
        values, problems = overrides.split(words)
        if problems:
            raise RequestError(*problems)
        given = overrides.unquote(values.pop("output_dir", "null"))
        self.folder = fresh_path("sweep") if given == "null" else absolute(given)
        self.report = self.folder / REPORT
        self._state, self._out = self.folder / _STATE, out
        launcher = {key: values.pop(key) for key in list(values) if key.startswith("hydra")}
        self._cells = expand(values | {"on_unsupported": "skip"})
        self._launcher = Launcher(launcher, self._state)

    def run(self) -> tuple[list[Row], int]:
        with explaining_os_errors(self.folder):
            found = [path.name for path in self.folder.iterdir()] if self.folder.exists() else []
            if found and _STATE not in found and not self._cells[0].request.overwrite:
                message = f"{self.folder} holds {some(sorted(found))}, and no sweep."
                raise RequestError(Problem("output_dir", message, "Choose another folder, or add overwrite=true."))
            self._state.mkdir(parents=True, exist_ok=True)
            held = FileLock(self._state / "lock", timeout=0).acquire()
        with held:
            runs = [self._judged(cell) for cell in self._cells]
            self._do(runs)
            rows = compare({run.folder.path: run.result for run in runs if run.result})
            write_whole(self.report, comparison_page(rows))
        return rows, max(run.exit_code for run in runs)

    def _judged(self, cell: Cell) -> _Run:
        request = cell.request.model_copy(update={"output_dir": str(self.folder / cell.name)})
        return _Run(cell, request, judge(request), RunFolder(self.folder / cell.name))

    def _do(self, runs: list[_Run]) -> None:
        # Cells that differ only in their GPU have the same key, and so share one export. A search is its cell's own.
        sharing = defaultdict(list)
        for run in runs:
            try:
                if run.verdict.reasons or run.verdict.plan is None:
                    self._settle(run, run_job(self._may_replace_a_skip(run), Progress(self._out)))
                else:
                    if run.request.bench.enabled:
                        Benchmark(run.request, run.verdict.plan.source)
                    key = _key(run.verdict.plan)
                    self._claim(run, key)
                    programs = run.request.engine_path, run.request.llamacpp_dir
                    sharing[key, programs, run.request.recipe.goal and run.cell.name].append(run)
            except HyperquantError as error:
                self._fail(run, error)

        leaders = [next((run for run in group if run.folder.model.exists()), group[0]) for group in sharing.values()]
        waiting = [run for run in leaders if run.result is None]
        for run, outcome in zip(waiting, self._launcher.launch([self._child(run) for run in waiting]), strict=True):
            self._collect(run, outcome)
        for leader, group in zip(leaders, sharing.values(), strict=True):
            for run in (run for run in group if run.result is None):
                self._follow(run, leader)
        self._bench([run for group in sharing.values() for run in group if run.request.bench.enabled])

    def _bench(self, runs: list[_Run]) -> None:
        """Once every model is made, so that no timing shares the machine with a job."""
        waiting = [run for run in runs if run.exit_code in (0, 4) and not self._is_benched(run)]
        children = [Child(run.cell.name, ["bench", str(run.folder.path), *_bench_words(run)]) for run in waiting]
        for run, outcome in zip(waiting, self._launcher.launch_alone(children), strict=True):
            assert run.result is not None
            if outcome == 0:
                run.result = read_result(run.folder.path)
                write_whole(self._state / f"{run.cell.name}.bench", json.dumps(_bench_words(run)))
            else:
                run.result = run.result.model_copy(update={"error": "Its benchmark failed; its log has the details."})
                run.exit_code = max(run.exit_code, 3)

    def _is_benched(self, run: _Run) -> bool:
        record = self._state / f"{run.cell.name}.bench"
        has_figures = run.result is not None and run.result.speed is not None
        return has_figures and record.exists() and json.loads(record.read_bytes()) == _bench_words(run)

    def _may_replace_a_skip(self, run: _Run) -> Request:
        """A skip is judged afresh each time, and what it left is the sweep's own."""
        with suppress(RequestError):
            if read_result(run.folder.path).status == "skipped" and not run.folder.model.exists():
                return run.request.model_copy(update={"overwrite": True})
        return run.request

    def _claim(self, run: _Run, key: str) -> None:
        """Takes the cell's earlier result if it was made with these settings."""
        record = self._state / f"{run.cell.name}.json"
        if run.folder.model.exists() and record.exists() and json.loads(record.read_bytes()) == key:
            with suppress(RequestError):
                if (earlier := read_result(run.folder.path)).status in ("done", "gate_missed"):
                    self._settle(run, earlier)
            return
        run.request = self._may_replace_a_skip(run)
        RunFolder.for_request(run.request)
        if run.folder.model.exists():
            # With overwrite=true the earlier model stays until the new one is verified, so the key must wait too.
            record.unlink(missing_ok=True)
        else:
            write_whole(record, json.dumps(key))

    def _child(self, run: _Run) -> Child:
        if run.folder.model.exists() and (self._state / f"{run.cell.name}.json").exists():
            words = [f"{key}={value}" for key, value in run.cell.values.items() if key in ("task_dir", *_SERVING_KEYS)]
            return Child(run.cell.name, ["evaluate", str(run.folder.path), *words])
        words = [*run.cell.words, f"output_dir={run.folder.path}", f"overwrite={run.request.overwrite}"]
        if run.request.bench.enabled:
            words += ["bench.enabled=false", *(f"{key}=null" for key in _URL_KEYS)]
        return Child(run.cell.name, words)

    def _collect(self, run: _Run, outcome: int | str) -> None:
        if outcome in (0, 4):
            self._settle(run, read_result(run.folder.path))
            return
        if isinstance(outcome, str):
            cause = f"The launcher lost the job: {outcome}."
        elif outcome < 0:
            cause = f"The job was killed by {signal.Signals(-outcome).name}, as happens when memory runs out."
        else:
            cause = f"The job ended with code {outcome}; its messages are above."
            with suppress(RequestError):
                cause = read_result(run.folder.path).error or cause
        self._record_failure(run, cause, 2 if outcome == 2 else 3)

    def _follow(self, run: _Run, leader: _Run) -> None:
        assert leader.result is not None
        assert run.verdict.plan is not None
        if leader.result.status == "failed":
            self._record_failure(run, f"It shares the export of {leader.cell.name}, which failed.", leader.exit_code)
            return
        try:
            self._settle(run, adopt(run.verdict, leader.folder, leader.verdict.warnings, Progress(self._out)))
        except OSError as error:
            self._record_failure(run, f"The export of {leader.cell.name} could not be shared: {error}.", 3)

    def _settle(self, run: _Run, result: Result) -> None:
        run.result, run.exit_code = result, result.exit_code
        if run.verdict.plan and result.status != "skipped":
            write_whole(self._state / f"{run.cell.name}.json", json.dumps(_key(run.verdict.plan)))

    def _fail(self, run: _Run, error: HyperquantError) -> None:
        show_problems(self._out, [Problem(f"{run.cell.name}: {p.where}", p.message, p.fix) for p in error.problems])
        self._record_failure(run, str(error), error.exit_code)

    def _record_failure(self, run: _Run, cause: str, exit_code: int) -> None:
        job = Job(run.request, run.folder, Progress(self._out))
        job.note(error=cause)
        has_own_record = False
        with suppress(RequestError):
            if has_own_record := (own := read_result(run.folder.path)).error == cause:
                job.result = own
        # This writes nothing over the job's own record, a model, or the user's files.
        with suppress(RequestError, OSError), run.folder.claimed(run.request):
            if not has_own_record:
                job.record()
        run.result, run.exit_code = job.result, exit_code


def _bench_words(run: _Run) -> list[str]:
    return [word for word in run.cell.words if word.startswith(("bench.", *_SERVING_KEYS, *_URL_KEYS))]


def _key(plan: Plan) -> str:
    """All that the export and its measurements depend on."""
    request = plan.choices.request if plan.choices else plan.request
    recipe = request.recipe
    texts = (recipe.calibration.dataset, recipe.evaluation.text, recipe.evaluation.perplexity)
    files = [cache.file_digest(Path(name)) for name in texts if name and Path(name).is_absolute()]
    if request.task_dir and recipe.evaluation.tasks:
        files += cache.task_digests(absolute(request.task_dir))
    settings = [recipe.model_dump(mode="json"), request.engine, request.tp, request.engine_args]
    # What meets a goal depends on the GPU.
    settings += [request.gpu.model_dump(mode="json"), request.context, request.allow_emulated] * bool(recipe.goal)
    return cache.digest([settings, cache.identity(plan.source), files])
