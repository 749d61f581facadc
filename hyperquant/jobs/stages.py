"""The stages of a job that read weights: calibrate and quantize, verify, publish, evaluate."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import hyperquant.quantize.quark_adapter  # noqa: F401 (first, since it imports torch with the garbage collector paused)
from hyperquant.core.diagnosis import is_out_of_memory
from hyperquant.core.errors import Problem, RequestError, some
from hyperquant.core.private import BUILT_IN_TEXTS
from hyperquant.core.process import callers_state
from hyperquant.core.result import Calibrated, Size, TextFed
from hyperquant.evaluate import gate
from hyperquant.evaluate.evaluator import Evaluator
from hyperquant.formats import format_named
from hyperquant.formats.exporter import Exporter
from hyperquant.jobs.folder import weight_bytes
from hyperquant.jobs.job import FaultyExport, Job
from hyperquant.jobs.keys import job_key
from hyperquant.jobs.losses.measure import measure_losses
from hyperquant.jobs.losses.remedy import with_remedy
from hyperquant.jobs.poor_text import require_useful_text
from hyperquant.jobs.provenance import (
    NAME_THE_SOURCE,
    NO_CHECKSUMS,
    export_checksums,
    require_same_source,
    require_unchanged_source,
)
from hyperquant.jobs.worker import Leader
from hyperquant.model.files import is_for_people
from hyperquant.model.identity import checksums
from hyperquant.model.soundness import files_left_out
from hyperquant.planning import matrix
from hyperquant.planning.plan import Plan
from hyperquant.report import wording
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.cpu_products import fast_cpu_linear
from hyperquant.text import tokens
from hyperquant.text.graded import has_any, predicted_when_served
from hyperquant.text.sources import Corpus, Purpose
from hyperquant.text.tokens import Sample, Text

if TYPE_CHECKING:
    from hyperquant.evaluate.tasks import Tasks

_TOKENS_SHOWN = 96
_NO_REPLIES = (
    "The evaluation samples hold no reply, so fidelity is graded on their prompts, which a served model does not "
    "predict. Raise recipe.evaluation.seq_len, or use chats with replies."
)


def run_stages(job: Job, plan: Plan, corpora: dict[Purpose, Corpus], leader: Leader) -> None:
    """Makes the plan's model and evaluates it. A job that has its model already is only evaluated."""
    with callers_state():
        _run_stages(job, plan, corpora, leader)


def _run_stages(job: Job, plan: Plan, corpora: dict[Purpose, Corpus], leader: Leader) -> None:
    tasks = _load_tasks(job)
    export_format = format_named(plan.recipe.format.name)
    with JobContext(plan, job.progress, job.folder.work, export_format.run_source) as context:
        # All that can refuse the job comes before its weights are downloaded and read.
        calibration = _text(job, context, corpora.get("calibration"))
        held_out = _text(job, context, corpora.get("evaluation"), calibration)
        if calibration and job.result.model_path is None:
            require_useful_text(plan, calibration.samples, context.tokenizer, job.progress)
        if held_out and not has_any(predicted_when_served(held_out.samples, context.tokenizer)):
            job.progress.warn(_NO_REPLIES)
        evaluator = Evaluator(context, tasks)
        context.fetch_source()
        plan = context.plan
        exporter = export_format.exporter(context, plan)
        if job.result.model_path:
            _check_source_of_finished_run(job, exporter)

        is_measured = False
        if job.result.model_path is None:
            _note_source(job, plan)
            job.folder.begin_work(plan.weights_key, search_beside=plan.request.output_dir is None)
            if plan.worker_count == 1:
                leader.dismiss()
            if plan.choices:
                exporter = _search(job, leader, context, evaluator, calibration.samples, held_out)
                is_measured = True
            else:
                _make(job, leader, exporter, calibration.samples, job.folder.draft)
            require_unchanged_source(job.result, plan.source)
            job.note(export_checksums=export_checksums(job.folder.draft))
            _note_peak(job, context)
            job.publish()
        leader.dismiss()
        is_emulated = matrix.is_emulated(plan.request, exporter.plan.selection.used_schemes)
        job.note(evidence_is_text_only=plan.anatomy.has_tower, emulated=is_emulated)
        if held_out and not is_measured:
            job.note(fidelity=evaluator.fidelity(exporter, job.folder.model, held_out), losses=None)
        if held_out and job.result.fidelity.kl:
            losses = measure_losses(exporter, job.folder.model, held_out.samples, job.result.fidelity.kl)
            job.note(losses=with_remedy(losses, exporter.plan, job.result.search))
        _evaluate(job, evaluator, exporter)


def _text(job: Job, context: JobContext, corpus: Corpus | None, calibrated: Text | None = None) -> Text:
    """Reads a text, and shows in the log and the result how it was read."""
    text = context.text(corpus, calibrated)
    if corpus and text:
        start = None
        if job.request.quote_text or corpus.source.name in BUILT_IN_TEXTS:
            start = context.tokenizer.decode(text.samples[0][:_TOKENS_SHOWN])
        fed = TextFed(purpose=corpus.source.purpose, column=corpus.column, first_sample=start)
        job.folder.add_to_log(wording.text_fed(fed))
        others = [other for other in job.result.texts if other.purpose != fed.purpose]
        job.note(texts=(*others, fed))
    return text


def _note_source(job: Job, plan: Plan) -> None:
    left_out = []
    if not plan.source.file_format:
        left_out = files_left_out(plan.source)
    if left_out:
        job.progress.say(f"Not copied into the export, since serving does not need them: {some(left_out, 12)}.")
    job.note(
        size=Size(source_bytes=plan.source.bytes_on_disk()),
        files_left_out=tuple(left_out),
        source_checksums=checksums(plan.source),
        job_key=job_key(plan),
    )


def _note_peak(job: Job, context: JobContext) -> None:
    largest = max(context.peak.value, job.result.largest_activation or 0)
    if math.isfinite(largest):
        job.note(largest_activation=largest or None)


def _check_source_of_finished_run(job: Job, exporter: Exporter) -> None:
    source = exporter.plan.source
    require_same_source(job.result, source)
    if job.result.source_checksums:
        return
    # Runs of version 0.2 have no checksums, but an export that is far from its source gives most changes away.
    job.progress.say(NO_CHECKSUMS)
    if not exporter.can_verify_later:
        return
    with job.progress.stage("Comparing the export with the source"):
        faults = [fault for fault in exporter.verify(job.folder.model).faults if not is_for_people(fault.where)]
    if faults:
        message = f"{source.name} and this run's export no longer match. {faults[0].where}: {faults[0].message}"
        raise RequestError(Problem("model", message, NAME_THE_SOURCE))


def _search(
    job: Job,
    leader: Leader,
    context: JobContext,
    evaluator: Evaluator,
    calibration: list[Sample],
    held_out: Text,
) -> Exporter:
    """Leaves the best model that it made as the draft, already measured."""
    from hyperquant.jobs.search.search import Made, run_search

    def attempt(plan: Plan, folder: Path) -> Made:
        exporter = format_named(plan.recipe.format.name).exporter(context, plan)
        job.request = plan.request
        job.note(scheme=plan.recipe.scheme, calibration=Calibrated())
        _make(job, leader, exporter, calibration, folder)
        if held_out:
            job.note(fidelity=evaluator.fidelity(exporter, folder, held_out))
        return Made(exporter, job.request, job.result)

    best, search = run_search(context, calibration, job.folder.draft, attempt)
    job.request = best.request
    job.result = best.result
    job.note(search=search)
    return best.exporter


def _make(job: Job, leader: Leader, exporter: Exporter, samples: list[Sample], folder: Path) -> None:
    if not exporter.plan.needs_calibration:
        samples = []
    with fast_cpu_linear():
        _quantize(job, leader, exporter, samples, folder)
    _verify(job, leader, exporter, folder)


def _load_tasks(job: Job) -> "Tasks | None":
    if not job.request.recipe.evaluation.tasks:
        return None
    with job.progress.stage("Finding the tasks and their data"):
        from hyperquant.evaluate.tasks import load_tasks

        return load_tasks(job.request)


def _quantize(job: Job, leader: Leader, exporter: Exporter, samples: list[Sample], folder: Path) -> None:
    plan = exporter.plan
    calibration = plan.recipe.calibration
    if plan.learns_from_text:
        samples = tokens.in_equal_windows(samples)
    if samples:
        fed = Calibrated(dataset=calibration.dataset, samples=len(samples), tokens=sum(map(len, samples)))
        job.note(calibration=fed)
    batch_size = calibration.batch_size
    job.progress.work = "quantizing"
    while True:
        batches = tokens.in_batches(samples, batch_size)
        try:
            leader.call(exporter, "write", batches, folder)
            job.progress.work = None
            return
        except (RuntimeError, MemoryError) as error:
            batch_size = max(map(len, batches), default=0) // 2
            # Other workers would be left in the middle of a block.
            if batch_size == 0 or leader.workers.count > 1 or not is_out_of_memory(error):
                raise
        job.progress.warn(f"Calibration ran out of memory, so it goes on with batches of {batch_size}.")
        # The run's recipe must say what was done, to give the same bytes again.
        smaller = {"calibration": calibration.model_copy(update={"batch_size": batch_size})}
        job.request = job.request.model_copy(update={"recipe": plan.recipe.model_copy(update=smaller)})


def _verify(job: Job, leader: Leader, exporter: Exporter, folder: Path) -> None:
    with job.progress.stage("Verifying"):
        verification = leader.call(exporter, "verify", folder)
        if verification.faults:
            raise FaultyExport(*verification.faults)
    job.note(
        size=Size(source_bytes=exporter.plan.source.bytes_on_disk(), export_bytes=weight_bytes(folder)),
        layer_errors={name: round(error, 5) for name, error in verification.layer_errors.items()},
    )


def _evaluate(job: Job, evaluator: Evaluator, exporter: Exporter) -> None:
    export = job.folder.model
    limits = job.request.recipe.evaluation
    fresh = evaluator.recovery(exporter, export)
    require_unchanged_source(job.result, exporter.plan.source)
    # An earlier evaluation's other tasks still hold.
    measured_again = {row.task for row in fresh}
    earlier = [row for row in job.result.recovery if row.task not in measured_again]
    rows = tuple(gate.judged(row, limits.max_gap) for row in (*earlier, *fresh))
    missed = gate.misses(rows, job.result, limits)
    for sentence in gate.why_unjudged(rows):
        if sentence not in missed:
            job.progress.warn(sentence)
    _note_peak(job, exporter.context)
    job.advise()
    job.folder.add_scores(evaluator.scores)
    job.note(unfinished="benchmark" if job.request.bench.enabled else None)
    job.record(recovery=rows, status="gate_missed" if missed else "done", error="\n".join(missed) or None)
