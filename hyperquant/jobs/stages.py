"""The stages of a job that read weights: calibrate and quantize, verify, publish, evaluate."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import hyperquant.quantize.quark_adapter  # noqa: F401 (first, since it imports torch with the garbage collector paused)
from hyperquant.analysis.losses import measure_losses
from hyperquant.analysis.remedy import with_remedy
from hyperquant.config.schema import Recipe
from hyperquant.core.diagnosis import is_out_of_memory
from hyperquant.core.errors import some
from hyperquant.core.measurements import Fidelity, Losses
from hyperquant.core.private import BUILT_IN_TEXTS
from hyperquant.core.process import callers_state
from hyperquant.core.result import Calibrated, Size, TextFed
from hyperquant.evaluate import gate
from hyperquant.evaluate.evaluator import Evaluator
from hyperquant.formats import format_named
from hyperquant.formats.exporter import Exporter, ModelPair
from hyperquant.formats.findings import FaultyExport
from hyperquant.formats.foreign import open_foreign
from hyperquant.formats.foreign_pair import ForeignPair
from hyperquant.jobs.calibration_text import require_useful_text, sink_samples, with_general_samples
from hyperquant.jobs.folder import weight_bytes
from hyperquant.jobs.job import Job
from hyperquant.jobs.migration import require_near_its_source
from hyperquant.jobs.provenance import (
    command_key,
    export_checksums,
    job_key,
    require_same_source,
    require_unchanged_source,
)
from hyperquant.jobs.worker import Leader
from hyperquant.model.locate import open_as_stored, with_weights
from hyperquant.model.soundness import files_left_out
from hyperquant.planning.evaluation import is_cheap_to_trace
from hyperquant.planning.plan import Plan
from hyperquant.report import wording
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.cpu_products import fast_cpu_linear
from hyperquant.runtime.devices import free_gpu_memory
from hyperquant.text import tokens
from hyperquant.text.graded import has_any, predicted_when_served
from hyperquant.text.sources import Corpus, Purpose
from hyperquant.text.tokens import Sample, Text

_TOKENS_SHOWN = 96
_NOT_TRACED = (
    "Tracing it reads the weights several times more, so the job has left that out. To add it, run "
    "`hyperquant evaluate` with this run's folder."
)
_NO_REPLIES = (
    "The evaluation samples hold no reply, so fidelity is graded on their prompts, which a served model does not "
    "predict. Raise recipe.evaluation.seq_len, or use chats with replies."
)


@dataclass(frozen=True)
class _Export:
    """A model that was made and verified."""

    exporter: Exporter
    recipe: Recipe
    """What gives these bytes again: the plan's recipe, with the size of batch that fitted."""
    findings: dict[str, Any]
    """The fields of the result that making it has settled."""


def run_stages(job: Job, plan: Plan, corpora: dict[Purpose, Corpus], leader: Leader) -> None:
    """Makes the plan's model and evaluates it. A job that has its model already is only evaluated."""
    is_made = job.result.model_path is not None
    export_format = format_named(plan.recipe.format.name)
    with callers_state(), ExitStack() as cleanup:
        # All that can refuse the job without its weights comes before they are downloaded.
        tasks = None
        if job.request.recipe.evaluation.tasks:
            with job.progress.stage("Finding the tasks and their data"):
                from hyperquant.evaluate.tasks import load_tasks

                tasks = load_tasks(job.request)
        context = cleanup.enter_context(JobContext(plan, job.progress, job.folder.work, export_format.run_source))
        calibration, held_out = _texts(job, context, corpora)
        evaluator = Evaluator(context, tasks)
        context.fetch_source()

        models: ModelPair
        if plan.request.checkpoint:
            models = _open_checkpoint(job, context)
        elif is_made:
            models = export_format.exporter(context, context.plan)
            require_same_source(job.result, context.plan.source)
            if not job.result.source_checksums:
                require_near_its_source(models, job.folder.model)
        else:
            models = _make_model(job, context, leader, evaluator, calibration, held_out)
        leader.dismiss()

        job.note(evidence_is_text_only=plan.anatomy.has_tower)
        # A search has measured each of its trials.
        if held_out and (is_made or not plan.choices):
            job.note(fidelity=evaluator.fidelity(models, job.export, held_out), losses=None)
        free_gpu_memory()
        if plan.request.checkpoint and not is_made:
            job.publish_without_model()
        if isinstance(models, Exporter):
            job.note(emulated=models.plan.is_emulated)
            if held_out and job.result.fidelity.kl:
                losses = Losses(unavailable=_NOT_TRACED)
                if is_made or is_cheap_to_trace(plan):
                    losses = measure_losses(models, job.export, held_out.samples, job.result.fidelity.kl)
                job.note(losses=with_remedy(losses, models.plan, job.result.search))
        _evaluate(job, evaluator, models)


def _open_checkpoint(job: Job, context: JobContext) -> ModelPair:
    """Fetches a checkpoint that was quantized elsewhere. A new run takes it for its model."""
    source = context.plan.source
    with job.progress.stage("Fetching the checkpoint"):
        stored = with_weights(open_as_stored(str(job.request.checkpoint)))
    foreign = open_foreign(stored, source)
    require_same_source(job.result, source)
    if job.result.checkpoint is None:
        size = Size(source_bytes=source.bytes_on_disk(), export_bytes=stored.bytes_on_disk())
        job.note(size=size, source_checksums=context.manifest.whole())
        job.adopt(stored, foreign.title)
    return ForeignPair(context, context.plan, foreign)


def _texts(job: Job, context: JobContext, corpora: dict[Purpose, Corpus]) -> tuple[list[Sample], Text]:
    """The samples to calibrate on, and the text that is held out to measure on."""
    calibration = _text(job, context, corpora.get("calibration"))
    held_out = _text(job, context, corpora.get("evaluation"), calibration)
    samples = calibration.samples
    if samples and job.result.model_path is None:
        require_useful_text(context.plan, samples, context.tokenizer, job.progress)
        samples = with_general_samples(context, samples)
    if held_out and not has_any(predicted_when_served(held_out.samples, context.tokenizer)):
        job.progress.warn(_NO_REPLIES)
    return samples, held_out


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


def _make_model(
    job: Job, context: JobContext, leader: Leader, evaluator: Evaluator, calibration: list[Sample], held_out: Text
) -> Exporter:
    """Makes the plan's export, or the best one that a search finds, and publishes it as the run's model."""
    plan, draft = context.plan, job.folder.draft
    # A log that serves as text may grow while the job runs.
    command = command_key(plan)
    left_out = [] if plan.source.file_format else files_left_out(plan.source)
    if left_out:
        job.progress.say(f"Not copied into the export, since serving does not need them: {some(left_out, 12)}.")
    job.note(size=Size(source_bytes=plan.source.bytes_on_disk()), files_left_out=tuple(left_out))
    job.folder.begin_work(plan.weights_key, search_beside=plan.request.output_dir is None)
    if plan.worker_count == 1:
        leader.dismiss()

    make = partial(_make, leader, context, calibration, held_out)
    if plan.choices:
        export = _search(context, make, evaluator, calibration, held_out, draft)
    else:
        export = make(plan, draft)

    job.note(source_checksums=context.manifest.whole(), job_key=job_key(plan, command))
    require_unchanged_source(job.result, plan.source)
    job.note(export_checksums=export_checksums(draft), **export.findings)
    _note_peak(job, context)
    job.publish(made_by=export.exporter.plan.request.model_copy(update={"recipe": export.recipe}))
    return export.exporter


def _note_peak(job: Job, context: JobContext) -> None:
    largest = max(context.peak.value, job.result.largest_activation or 0)
    if math.isfinite(largest):
        job.note(largest_activation=largest or None)


def _search(
    context: JobContext,
    make: Callable[[Plan, Path], _Export],
    evaluator: Evaluator,
    calibration: list[Sample],
    held_out: Text,
    draft: Path,
) -> _Export:
    """Leaves the best model that it made as the draft, already measured."""
    from hyperquant.analysis.search import run_search

    exports = []

    def attempt(plan: Plan, folder: Path) -> tuple[int, Fidelity]:
        export = make(plan, folder)
        fidelity = evaluator.fidelity(export.exporter, folder, held_out) if held_out else Fidelity()
        free_gpu_memory()
        exports.append(replace(export, findings=export.findings | {"fidelity": fidelity}))
        return export.findings["size"].export_bytes, fidelity

    context.check_whole_source()
    best, search = run_search(context, calibration, draft, attempt)
    return replace(exports[best], findings=exports[best].findings | {"search": search})


def _make(
    leader: Leader, context: JobContext, samples: list[Sample], held_out: Text, plan: Plan, folder: Path
) -> _Export:
    """Quantizes the plan's model into the folder, and verifies it."""
    exporter = format_named(plan.recipe.format.name).exporter(context, plan)
    calibration, calibrated = plan.recipe.calibration, Calibrated()
    samples = samples if plan.needs_calibration else []
    if plan.learns_from_text:
        samples = tokens.in_equal_windows(samples)
    if samples:
        for_sinks = sink_samples(context, samples) if plan.guards_sinks else []
        calibrated = Calibrated(
            dataset=calibration.dataset,
            samples=len(samples),
            tokens=sum(map(len, samples)),
            general_samples=calibration.added_samples,
            sink_samples=len(for_sinks),
        )
        samples = samples + for_sinks
    with fast_cpu_linear():
        batch_size = _quantize(leader, exporter, samples, held_out, folder)

    with context.progress.stage("Verifying"):
        verification = exporter.verify(folder)
        if verification.faults:
            raise FaultyExport(*verification.faults)
    findings = {
        "scheme": plan.recipe.scheme,
        "calibration": calibrated,
        "size": Size(source_bytes=plan.source.bytes_on_disk(), export_bytes=weight_bytes(folder)),
        "layer_errors": {name: round(error, 5) for name, error in verification.layer_errors.items()},
    }
    as_fitted = {"calibration": calibration.model_copy(update={"batch_size": batch_size})}
    return _Export(exporter, plan.recipe.model_copy(update=as_fitted), findings)


def _quantize(leader: Leader, exporter: Exporter, samples: list[Sample], held_out: Text, folder: Path) -> int:
    """Writes the export, and returns the size of batch that fitted in memory."""
    progress = exporter.context.progress
    batch_size = exporter.plan.recipe.calibration.batch_size
    progress.work = "quantizing"
    while True:
        batches = tokens.in_batches(samples, batch_size)
        try:
            leader.write(exporter, batches, folder, held_out.samples)
            progress.work = None
            return batch_size
        except (RuntimeError, MemoryError) as error:
            batch_size = len(max(batches, key=lambda batch: sum(map(len, batch)), default=[])) // 2
            # Other workers would be left in the middle of a block.
            if batch_size == 0 or leader.workers.count > 1 or not is_out_of_memory(error):
                raise
        free_gpu_memory()
        progress.warn(f"Calibration ran out of memory, so it goes on with batches of {batch_size}.")


def _evaluate(job: Job, evaluator: Evaluator, models: ModelPair) -> None:
    export = job.export
    limits = models.plan.recipe.evaluation
    server = evaluator.server(models, export)
    job.note(server=server)
    # Only a server that is known to compute the export may answer for it.
    if server is None or server.holds == "export":
        job.note(answers=evaluator.answers(models, export))
    fresh = evaluator.recovery(models, export)
    require_unchanged_source(job.result, models.plan.source)
    # An earlier evaluation's other tasks still hold.
    measured_again = {row.task for row in fresh}
    earlier = [row for row in job.result.recovery if row.task not in measured_again]
    rows = tuple(gate.judged(row, limits.max_gap) for row in (*earlier, *fresh))
    missed = gate.misses(rows, job.result, limits)
    for sentence in gate.why_unjudged(rows):
        if sentence not in missed:
            job.progress.warn(sentence)
    _note_peak(job, models.context)
    job.advise()
    job.folder.add_scores(evaluator.scores)
    job.note(unfinished="benchmark" if job.request.bench.enabled else None)
    job.record(recovery=rows, status="gate_missed" if missed else "done", error="\n".join(missed) or None)
