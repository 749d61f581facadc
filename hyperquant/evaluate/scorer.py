"""Scores a source and its export on lm-eval's tasks, on the same backend and in batches of the same size.

`backend: auto` is vLLM if that can serve both models here, and else transformers.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache as once
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hyperquant.config.schema import Evaluation, Request
from hyperquant.core import cache
from hyperquant.core.diagnosis import is_out_of_memory
from hyperquant.core.errors import Problem, RequestError, RunError
from hyperquant.core.result import Recovery
from hyperquant.core.units import in_bytes
from hyperquant.evaluate.server_check import require_two_models
from hyperquant.formats.exporter import Exporter
from hyperquant.planning.adapters import NOT_ON_DISK
from hyperquant.planning.evaluation import is_meant_for_chat, task_batch_size, whole_model_bytes
from hyperquant.planning.fit import estimate_fit, kv_cache_of
from hyperquant.planning.plan import Plan
from hyperquant.planning.verdict import judge_variant
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.devices import Devices, free_gpu_memory
from hyperquant.runtime.loading import load_whole
from hyperquant.serve.server import describe_server, find_engine, serving
from hyperquant.text.tokens import chat_tokens

if TYPE_CHECKING:
    from hyperquant.evaluate.tasks import Tasks


class _BatchTooLarge(Exception):
    """A task's activations did not fit in memory."""


class _NoServer(Exception):
    """vLLM, which the user had not asked for, did not start for the source."""


class Scorer:
    """Runs a job's tasks. `source_key` gives all about the source and the machine that cached scores depend on.

    It raises RequestError at once for what would otherwise fail only after the model has been quantized.
    """

    def __init__(self, context: JobContext, tasks: "Tasks", source_key: Callable[[], list[Any]]) -> None:
        self._context = context
        self._tasks = tasks
        self._source_key = source_key
        self._request = context.plan.request
        self._progress = context.progress
        self._options = context.plan.recipe.evaluation
        self._backend = self._options.backend
        self._batch_sizes: dict[str, int] = {}
        self.scores: dict[str, Any] = {}
        """Each sample's scores, for "source" and "export", once `recoveries` has run."""

        if self._options.chat_template and not context.tokenizer.chat_template:
            raise RequestError(Problem("recipe.evaluation.chat_template", "The model has none.", "Set it to false."))
        for name in tasks.tasks:
            if is_meant_for_chat(name) and not self._options_for(name).chat_template:
                self._progress.warn(f"{name} is meant to be run with a chat template, but gets none.")
        if self._backend == "transformers" or (self._backend == "auto" and why_not_vllm(context.plan, context.devices)):
            self._require_room()

    def recoveries(self, exporter: Exporter, export: Path) -> list[Recovery]:
        """Both models' scores in each metric of each task, with how they were measured."""
        from hyperquant.evaluate.harness import recoveries

        self._choose_backend(exporter)
        if self._backend == "server":
            require_two_models(exporter, export)
        try:
            self._score_both(exporter, export)
        except _NoServer as failure:
            self._progress.warn(f"{failure} The tasks run in transformers instead.")
            self._backend = "transformers"
            self._require_room()
            self._score_both(exporter, export)

        rows = []
        for row in recoveries(self._tasks, self.scores["source"], self.scores["export"]):
            members = self._tasks.pools.get(row.task, [row.task])
            has_template = all(self._options_for(name).chat_template for name in members)
            method = {"backend": self._backend, "chat_template": has_template}
            rows.append(row.model_copy(update=method | {"batch_size": self._batch_sizes.get(row.task)}))
        return rows

    def _choose_backend(self, exporter: Exporter) -> None:
        if self._options.backend != "auto":
            return
        reason = why_not_vllm(exporter.plan, self._context.devices)
        if reason:
            self._backend = "transformers"
            self._progress.say(f"The tasks run in transformers, not in vLLM. {reason}")
        else:
            self._backend = "vllm"
            self._progress.say("The tasks run in vLLM.")

    def _require_room(self) -> None:
        devices = self._context.devices
        needed = whole_model_bytes(self._context.plan)
        if devices.first.type == "cpu" or needed < devices.free_bytes():
            return
        message = (
            f"In transformers, tasks need the whole model in 16 bits: {in_bytes(needed)}, "
            f"where this job's GPUs have {in_bytes(devices.free_bytes())} free."
        )
        fix = "Use more GPUs, or leave the tasks out and run them later with recipe.evaluation.backend=server."
        raise RequestError(Problem("recipe.evaluation.tasks", message, fix))

    def _score_both(self, exporter: Exporter, export: Path) -> None:
        self.scores = {"source": {}, "export": {}}
        self._batch_sizes = {}
        if self._backend == "transformers":
            self._batch_sizes = dict.fromkeys(self._tasks.tasks, self._first_batch_size())
        # Where the export needs a smaller batch, the source is scored again.
        while len(self.scores["source"]) < len(self._tasks.tasks):
            for role in ("source", "export"):
                # The model needs the memory of whatever ran before it.
                free_gpu_memory()
                self._score_missing(role, exporter, export)
        free_gpu_memory()

    def _score_missing(self, role: str, exporter: Exporter, export: Path) -> None:
        with ExitStack() as cleanup:
            # If all of its scores are cached, the model is never loaded.
            model = once(partial(self._load, cleanup, role, exporter, export))
            cleanup.callback(model.cache_clear)
            for name in self._tasks.tasks:
                while name not in self.scores[role]:
                    try:
                        self.scores[role][name] = self._cached_score(role, name, model)
                        continue
                    except _BatchTooLarge:
                        self._halve_batch(role, name)
                    free_gpu_memory()

    def _halve_batch(self, role: str, name: str) -> None:
        """Padding changes a batch's results a little, so scores from the larger batch are dropped."""
        self._batch_sizes[name] //= 2
        self.scores["source"].pop(name, None)
        self.scores["export"].pop(name, None)
        self._progress.warn(
            f"The {role} ran out of memory on {name}, so both models take it in batches of {self._batch_sizes[name]}."
        )

    def _cached_score(self, role: str, name: str, model: Callable[[], Any]) -> Any:
        # What a running server holds can change without our knowing.
        if role == "export" or self._backend == "server":
            return self._score(role, name, model)
        key = [*self._source_key(), self._tasks.key(name, self._options), self._settings(name)]
        return cache.cached("scores", key, partial(self._score, role, name, model))

    def _score(self, role: str, name: str, model: Callable[[], Any]) -> Any:
        from hyperquant.evaluate.harness import score_task

        batch_size = self._batch_sizes.get(name)
        with self._progress.stage(f"Scoring the {role} on {name}", work="whole model"):
            loaded = model()
            self._progress.work = "tasks"
            try:
                return score_task(loaded, name, self._tasks.tasks[name], self._options_for(name))
            except (RuntimeError, MemoryError) as error:
                if batch_size and batch_size > 1 and is_out_of_memory(error):
                    raise _BatchTooLarge from error
                raise

    def _load(self, cleanup: ExitStack, role: str, exporter: Exporter, export: Path) -> Any:
        """The source or the export as lm-eval takes it. A server that is started for it ends with `cleanup`."""
        from hyperquant.evaluate.backends import InProcess, Served

        request = self._request
        source = self._context.plan.source
        if self._backend == "transformers":
            if role == "source":
                model = load_whole(source, self._context.devices, request.trust_remote_code, warn=self._progress.warn)
            else:
                model = exporter.whole_model(export)
            return InProcess(model, tokenizer=self._context.tokenizer)

        url = getattr(request, f"{role}_url")
        if self._backend == "vllm":
            folder = export if role == "export" else source.path(".")
            here = on_this_machine(request, self._context.devices)
            try:
                url = cleanup.enter_context(serving(here, folder, quantized=role == "export", source=source))
            except RunError as error:
                # An export that vLLM cannot serve, where it serves the source, is a fault that no score may hide.
                if self._options.backend == "auto" and role == "source":
                    raise _NoServer(f"vLLM could not serve the source. {error.problems[0].message}") from error
                raise
        server = describe_server(url)
        length = server.context or request.context or self._context.plan.fit.context
        return Served(server.url, server.model, length, source, request.trust_remote_code)

    def _first_batch_size(self) -> int:
        devices = self._context.devices
        if self._options.batch_size:
            return self._options.batch_size
        if devices.first.type == "cpu":
            return 1
        # The free memory would give another batch, and so other scores, from one run to the next.
        return task_batch_size(self._context.plan, devices.memory_bytes(), len(devices.all))

    def _options_for(self, name: str) -> Evaluation:
        """The recipe's options, with the template and the batch settled for this task."""
        has_template = self._options.chat_template
        if has_template is None:
            has_template = is_meant_for_chat(name) and bool(self._context.tokenizer.chat_template)
        settled = {"chat_template": has_template, "batch_size": self._batch_sizes.get(name)}
        return self._options.model_copy(update=settled)

    def _settings(self, name: str) -> list[Any]:
        """All that a task's scores depend on, beyond the model and the task."""
        request = self._request
        options = self._options_for(name)
        settings: list[Any] = [options.limit, self._backend, options.batch_size, metadata.version("lm-eval")]
        if options.chat_template:
            # A template may print today's date.
            settings.append(chat_tokens([{"role": "user", "content": ""}], self._context.tokenizer, date=None))
        if self._backend == "vllm":
            # Installing another version rewrites the program.
            program = Path(find_engine(on_this_machine(request, self._context.devices)))
            settings.append(
                [str(program), program.stat().st_mtime_ns, request.engine_args, request.tp, request.context]
            )
        return settings


def why_not_vllm(plan: Plan, devices: Devices) -> str | None:
    """The reason, as a sentence, why vLLM cannot serve the plan's source and export here, or None if it can."""
    request = plan.request
    if request.engine != "vllm":
        return "The export is made for another engine."
    if plan.source.merge:
        return NOT_ON_DISK
    try:
        find_engine(request)
    except RequestError as error:
        return error.problems[0].message
    if devices.first.type == "cpu":
        return "The job runs on the CPU."
    if devices.first.index:
        return f"It would not keep to {devices.first}."
    if len(devices.all) < request.tp:
        return f"tp={request.tp} needs more GPUs than this job has."
    gpu = devices.profile()
    if gpu is None:
        return f"No GPU profile matches this machine's {devices.name}."
    refusals = judge_variant(on_this_machine(request, devices), plan).refusals
    if refusals:
        return refusals[0].message
    kv_cache = kv_cache_of(plan.source, plan.anatomy, request.tp, in_fp8=False)
    weights = sum(tensor.bytes for tensor in plan.source.stored_tensors.values())
    source_fit = estimate_fit(plan.source, kv_cache, weights, gpu, request.tp, request.context)
    if not source_fit.fits:
        return f"The source does not fit {gpu.name} with tp={request.tp} and a context of {source_fit.context:,}."
    return None


def on_this_machine(request: Request, devices: Devices) -> Request:
    """The request as one to serve with vLLM on these devices, which need not be the GPU that it names."""
    return request.model_copy(update={"engine": "vllm", "gpu": devices.profile() or request.gpu})
