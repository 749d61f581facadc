"""The stages of a job that read weights: calibrate and quantize, verify, publish, evaluate."""

from pathlib import Path
from typing import TYPE_CHECKING

import hyperquant.quantize  # noqa: F401 (first, since it imports torch with the garbage collector paused)
from hyperquant.config.schema import Request
from hyperquant.core.diagnosis import is_out_of_memory_in_calibration
from hyperquant.core.errors import RunError
from hyperquant.core.result import Calibrated, Result, Size
from hyperquant.evaluate import gate
from hyperquant.evaluate.evaluator import Evaluator
from hyperquant.formats import Format, format_for
from hyperquant.jobs.folder import weight_bytes
from hyperquant.jobs.job import Job
from hyperquant.planning.plan import Plan
from hyperquant.runtime.devices import fast_cpu_linear
from hyperquant.runtime.source import Workbench
from hyperquant.text import tokens
from hyperquant.text.sources import Corpus, Purpose

if TYPE_CHECKING:
    from hyperquant.evaluate.tasks import Tasks

_TOKENS_COMPARED = 32


def run_stages(job: Job, plan: Plan, corpora: dict[Purpose, Corpus]) -> None:
    """A job that has its model already is only evaluated."""
    tasks = _load_tasks(job)
    with Workbench(plan, job.progress, job.folder.work) as bench:
        _run_on(bench, job, tasks, corpora)


def _run_on(bench: Workbench, job: Job, tasks: "Tasks | None", corpora: dict[Purpose, Corpus]) -> None:
    plan, writer = bench.plan, format_for(bench, bench.plan)
    evaluator = Evaluator(bench, tasks)
    calibration, held_out = bench.samples(corpora.get("calibration")), bench.samples(corpora.get("evaluation"))
    if {tuple(s[:_TOKENS_COMPARED]) for s in calibration if corpora["calibration"].documents} & {
        tuple(s[:_TOKENS_COMPARED]) for s in held_out
    }:
        job.progress.warn("The evaluation text was also calibrated on, so the fidelity may look better than it is.")
    if job.result.model_path is None:
        job.note(size=Size(source_bytes=bench.plan.source.bytes_on_disk()))
        job.folder.begin_work(plan.weights_key, search_beside=plan.request.output_dir is None)
        if plan.choices:
            writer, held_out = _search(job, bench, evaluator, calibration, held_out), []
        else:
            _make(job, writer, calibration, job.folder.draft)
        job.publish()
    _evaluate(job, evaluator, writer, held_out)


def _search(
    job: Job, bench: Workbench, evaluator: Evaluator, calibration: list[tokens.Sample], held_out: list[tokens.Sample]
) -> Format:
    """Leaves the best model that it made as the draft, already measured."""
    from hyperquant.jobs.search.search import run_search

    def attempt(plan: Plan, folder: Path) -> tuple[Format, Request, Result]:
        writer, job.request = format_for(bench, plan), plan.request
        job.note(scheme=plan.recipe.scheme, calibration=Calibrated())
        _make(job, writer, calibration if plan.needs_calibration else [], folder)
        if held_out:
            job.note(fidelity=evaluator.fidelity(writer, folder, held_out))
        return writer, job.request, job.result

    (writer, job.request, job.result), search = run_search(bench, calibration, job.folder.draft, attempt)
    job.note(search=search)
    return writer


def _make(job: Job, writer: Format, samples: list[tokens.Sample], folder: Path) -> None:
    with fast_cpu_linear():
        _quantize(job, writer, samples, folder)
    _verify(job, writer, folder)


def _load_tasks(job: Job) -> "Tasks | None":
    if not job.request.recipe.evaluation.tasks:
        return None
    with job.progress.stage("Finding the tasks and their data"):
        from hyperquant.evaluate.tasks import load_tasks

        return load_tasks(job.request)


def _quantize(job: Job, writer: Format, samples: list[tokens.Sample], folder: Path) -> None:
    plan = writer.plan
    calibration = plan.recipe.calibration
    if plan.learning_algorithms:
        samples = tokens.in_equal_windows(samples)
    if samples:
        fed = Calibrated(dataset=calibration.dataset, samples=len(samples), tokens=sum(map(len, samples)))
        job.note(calibration=fed)
    batch_size = calibration.batch_size
    while True:
        batches = tokens.in_batches(samples, batch_size)
        try:
            return writer.write(batches, folder)
        except (RuntimeError, MemoryError) as error:
            batch_size = max(map(len, batches), default=0) // 2
            if batch_size == 0 or not is_out_of_memory_in_calibration(error):
                raise
        job.progress.warn(f"Calibration ran out of memory, so it goes on with batches of {batch_size}.")
        # The run's recipe must say what was done, to give the same bytes again.
        smaller = {"calibration": calibration.model_copy(update={"batch_size": batch_size})}
        job.request = job.request.model_copy(update={"recipe": plan.recipe.model_copy(update=smaller)})


def _verify(job: Job, writer: Format, folder: Path) -> None:
    with job.progress.stage("Verifying"):
        verification = writer.verify(folder)
        if verification.faults:
            raise RunError(*verification.faults)
    job.note(
        size=Size(source_bytes=writer.plan.source.bytes_on_disk(), export_bytes=weight_bytes(folder)),
        layer_errors={name: round(error, 5) for name, error in verification.layer_errors.items()},
    )


def _evaluate(job: Job, evaluator: Evaluator, writer: Format, samples: list[tokens.Sample]) -> None:
    export, limits = job.folder.model, job.request.recipe.evaluation
    if samples:
        job.note(fidelity=evaluator.fidelity(writer, export, samples))
    fresh = evaluator.recovery(writer, export)
    # An earlier evaluation's other tasks still hold.
    earlier = [row for row in job.result.recovery if row.task not in {new.task for new in fresh}]
    rows = tuple(gate.judged(row, limits.max_gap) for row in (*earlier, *fresh))
    missed = gate.misses(rows, job.result, limits)
    job.folder.add_scores(evaluator.scores)
    job.record(recovery=rows, status="gate_missed" if missed else "done", error="\n".join(missed) or None)
