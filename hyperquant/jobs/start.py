"""One job, from a request to its result. Nothing heavy is imported until the request is known to be good."""

import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem, RequestError, RunError
from hyperquant.core.locations import absolute
from hyperquant.core.log import libraries_logged_to
from hyperquant.core.private import GENERAL, for_sharing
from hyperquant.core.progress import Progress
from hyperquant.core.result import Result
from hyperquant.core.run_files import read_result
from hyperquant.formats import all_formats
from hyperquant.formats.foreign import open_foreign
from hyperquant.jobs.folder import RunFolder, fresh_path, servable
from hyperquant.jobs.job import Job
from hyperquant.jobs.launch import started_here
from hyperquant.jobs.migration import NO_CHECKSUMS
from hyperquant.jobs.planner import judge
from hyperquant.jobs.preview import folder_problems, folder_with_its_model, needs_of, read_corpora
from hyperquant.jobs.provenance import require_same_source
from hyperquant.jobs.saved_recipe import SavedRecipe
from hyperquant.model.files import ADAPTER_CONFIG
from hyperquant.model.identity import Manifest
from hyperquant.model.locate import open_as_stored, with_weights
from hyperquant.planning.adapters import NOT_ON_DISK
from hyperquant.planning.evaluation import backend_mistakes
from hyperquant.planning.formats import engine_refusals
from hyperquant.planning.inputs import changed_tasks, with_base_of_a_copy
from hyperquant.planning.plan import Plan
from hyperquant.planning.source import open_source
from hyperquant.planning.verdict import Verdict
from hyperquant.serve.bench import Benchmark, require_engine_can_load
from hyperquant.serve.command import serve_command
from hyperquant.serve.server import describe_server, find_engine

if TYPE_CHECKING:
    from hyperquant.jobs.worker import Leader


def run_job(
    request: Request, progress: Progress, leader: "Leader | None" = None, verdict: Verdict | None = None
) -> Result:
    """Does the job and returns its result. Raises RequestError if nothing was run, and RunError if the run failed.

    `leader` is given if a launcher has started the other workers. Otherwise the job starts any that it needs.
    A caller that has judged the request already gives its `verdict`.
    """
    if request.params:
        raise RequestError(Problem("params", "It is for `hyperquant plan`: a job needs a real model.", "Use model=."))
    # Even a job that is refused or skipped says how it was understood.
    for warning in request.warnings:
        progress.warn(warning)
    verdict = verdict or judge(request)
    skips = bool(verdict.refusals) and request.on_unsupported == "skip"
    problems = list(verdict.mistakes if skips else verdict.reasons)
    warnings = list(verdict.warnings)
    if verdict.plan and not skips:
        if not problems and (made := folder_with_its_model(verdict.plan)):
            return _go_on(verdict.plan, made, progress)
        needs = needs_of(verdict.plan)
        warnings += map(str, needs.warnings)
        problems += [*needs.problems, *_backend_problems(request, is_made=False)]
    problems += folder_problems(verdict.plan.request if verdict.plan else request)
    if problems:
        raise RequestError(*problems)
    folder = RunFolder.for_request(request)
    if skips:
        return _skip(Job(request, folder, progress), verdict.refusals)

    plan = verdict.plan
    assert plan is not None
    benchmark = None
    if request.bench.enabled:
        benchmark = Benchmark(plan.request, plan.source)
    job = Job(plan.request_as_given, folder, progress, plan.source)
    _run_stages(job, plan, plan.needs_calibration, warnings, leader)
    if benchmark:
        _bench(job, benchmark)
    return job.result


def evaluate_checkpoint(request: Request, progress: Progress) -> Result:
    """Measures `request.checkpoint`, which was quantized elsewhere, and leaves a run that refers to it."""
    verdict = judge(request)
    plan = _plan_to_measure(verdict, request)
    assert request.checkpoint is not None
    stored = open_as_stored(request.checkpoint)
    # An engine must be told of an FP8 cache, which the recipe does.
    cache = "fp8" if open_foreign(stored, plan.source).has_fp8_cache else None
    name = Path(stored.name).name
    settled = {
        "recipe": plan.recipe.model_copy(update={"kv_cache": cache}),
        "recipe_name": name,
        "output_dir": request.output_dir or str(fresh_path(name[:60])),
    }
    plan = replace(plan, request=plan.request.model_copy(update=settled))
    job = Job(plan.request, RunFolder.for_request(plan.request), progress, plan.source)
    return _run_stages(job, plan, False, verdict.warnings)


def evaluate_again(request: Request, earlier: Result, progress: Progress) -> Result:
    """Measures the model that is in `request.output_dir` already."""
    assert request.output_dir is not None
    # The result has the model's own checksums, and all else is measured afresh, so no digest stands in the
    # way. The calibration text is read only to measure on other rows, and may be gone.
    calibration = request.recipe.calibration
    is_a_file = Path(calibration.dataset).is_absolute() and Path(calibration.dataset).is_file()
    may_overlap = is_a_file or calibration.dataset == request.recipe.evaluation.text
    reads_calibration = may_overlap and earlier.calibration.samples > 0
    if not reads_calibration:
        calibration = calibration.model_copy(update={"dataset": GENERAL})
    recipe = request.recipe.model_copy(update={"calibration": calibration, "digests": None})
    plan = _plan_to_measure(judge(request.model_copy(update={"recipe": recipe, "is_made": True})), request)
    job = Job(plan.request, RunFolder(absolute(request.output_dir)), progress, plan.source)
    job.continue_from(earlier)
    # A source on the hub is compared once it has been fetched.
    if plan.source.folder:
        require_same_source(earlier, plan.source)
    return _run_stages(job, plan, reads_calibration, job.changes_since_earlier_run())


def _plan_to_measure(verdict: Verdict, request: Request) -> Plan:
    """The plan for a model that is made already, which no refusal stands in the way of. Mistakes raise RequestError."""
    problems = [*verdict.mistakes, *_backend_problems(request, is_made=True)]
    if problems:
        raise RequestError(*problems)
    assert verdict.plan is not None
    return verdict.plan


def bench_again(request: Request, earlier: Result, progress: Progress) -> Result:
    """Serves the model that is in `request.output_dir` already."""
    refusals = engine_refusals(request)
    if refusals:
        raise RequestError(*refusals)
    require_engine_can_load(request, made_for=earlier.engine)
    request = with_base_of_a_copy(request)
    source = open_source(request, all_formats())
    job = Job(request, RunFolder(absolute(str(request.output_dir))), progress, source)
    job.continue_from(earlier)
    # The run is still served as it was made to be, whichever engine is measured.
    if earlier.serve_command and earlier.model_path:
        then, now = shlex.quote(earlier.model_path), shlex.quote(str(job.result.model_path))
        job.note(serve_command=earlier.serve_command.replace(f" {then}", f" {now}"))
    benchmark = Benchmark(request, source)
    if not earlier.source_checksums:
        progress.say(NO_CHECKSUMS)
    elif not request.source_url:
        require_same_source(earlier, with_weights(source))
    return _bench(job, benchmark)


def _go_on(plan: Plan, folder: RunFolder, progress: Progress) -> Result:
    """Does what is left of a job that has made its model already, which may be nothing."""
    request = plan.request.model_copy(update={"output_dir": str(folder.path)})
    with folder.claimed(None):
        folder.drop_work()
        result = read_result(folder.path)
        # A search, or a batch that was too large, has changed the recipe since it was given.
        request = request.model_copy(update={"recipe": SavedRecipe.read(folder.path).recipe})
    progress.say(f"Going on from an earlier run, which finished the model in {folder.path}.")
    has_moved = result.run_folder != str(folder.path)
    is_unquoted = any(text.purpose == "evaluation" and text.first_sample is None for text in result.texts)
    quotes_otherwise = is_unquoted if request.quote_text else for_sharing(result) != result
    if result.status == "failed" or has_moved or quotes_otherwise or changed_tasks(request, request.recipe.digests):
        result = evaluate_again(request, result, progress)
    if request.bench.enabled and (result.speed is None or result.unfinished):
        result = bench_again(request, result, progress)
    return result


def _bench(job: Job, benchmark: Benchmark) -> Result:
    """A failure leaves the run's result as it was, since its model is as good as before."""
    with job.folder.claimed(None), libraries_logged_to(job.folder.log, job.progress.console):
        try:
            speed = benchmark.run(servable(job.export), job.folder.path, job.progress)
        except RunError as error:
            raise RunError(*error.problems, Problem("log", f"The details are in {job.folder.log}.")) from error
        job.record_speed(speed)
    return job.result


def _run_stages(job: Job, plan: Plan, calibrates: bool, warnings: list[str], leader: "Leader | None" = None) -> Result:
    corpora, problems = read_corpora(plan, calibrates)
    if problems:
        raise RequestError(*problems)
    job.note_inputs()
    is_made = job.result.model_path is not None
    with (
        job.folder.claimed(None if is_made else job.request),
        libraries_logged_to(job.folder.log, job.progress.console),
    ):
        for warning in warnings:
            job.progress.warn(warning)
        try:
            with ExitStack() as cleanup:
                place = None
                # They are started first, so that they import torch while this process does.
                if leader is None and plan.worker_count > 1 and not is_made:
                    place = cleanup.enter_context(started_here(plan.worker_count))
                if plan.source.folder and not is_made:
                    # The first files come off the disk, and are hashed, while the libraries are imported.
                    cleanup.enter_context(Manifest(plan.source)).read_ahead_of(())
                with job.progress.stage("Importing torch and Quark"):
                    from hyperquant.jobs import stages, worker

                    if leader is None:
                        leader = cleanup.enter_context(worker.Leader(place).joined())
                stages.run_stages(job, plan, corpora, leader)
        except BaseException as error:
            raise job.fail(error) from error
        return job.result


def _backend_problems(request: Request, is_made: bool) -> Sequence[Problem]:
    options = request.recipe.evaluation
    mistakes = backend_mistakes(request, is_made)
    if mistakes:
        return mistakes
    try:
        for url in filter(None, (request.source_url, request.export_url) if is_made else ()):
            describe_server(url)
        if options.backend == "vllm" and (options.tasks or options.answers):
            find_engine(request.model_copy(update={"engine": "vllm"}))
    except RequestError as error:
        return error.problems
    return []


def _skip(job: Job, refusals: list[Problem]) -> Result:
    model = job.result.model
    assert model is not None
    serve: str | None = serve_command(job.request, model, quantized=False)
    if job.request.recipe.base_model or (absolute(model) / ADAPTER_CONFIG).is_file():
        job.progress.warn(f"{NOT_ON_DISK} Merge it with peft, or give it to your engine as a LoRA adapter.")
        serve = None
    reason = " ".join(problem.message for problem in refusals)
    with job.folder.claimed(job.request):
        job.record(status="skipped", skip_reason=reason, model_path=model, serve_command=serve)
    return job.result
