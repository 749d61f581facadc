"""Chooses where a source and its export run whole, for tasks and for answers, and loads or serves them there.

`backend: auto` is vLLM if that can serve both models here, and else transformers.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem, RequestError, RunError
from hyperquant.core.units import in_bytes
from hyperquant.evaluate.server_check import require_two_models
from hyperquant.formats.exporter import ModelPair
from hyperquant.planning.adapters import NOT_ON_DISK
from hyperquant.planning.capacity import Serving
from hyperquant.planning.evaluation import task_batch_size
from hyperquant.planning.plan import Plan
from hyperquant.planning.verdict import judge_variant
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.devices import Devices
from hyperquant.runtime.loading import load_whole
from hyperquant.serve.server import describe_server, find_engine, serving

Outcome = TypeVar("Outcome")
Open = Callable[[str, ExitStack], Any]
"""Gives "source" or "export", in transformers or as a `Server`. One that is started ends with the stack."""


class _NoServer(Exception):
    """vLLM, which the user had not asked for, did not start for the source."""


class Runner:
    """Runs the models for the recipe's `key`. It raises RequestError at once if they would not fit in memory.

    With `uses_any_url`, a model whose server the request names runs there, whatever the backend.
    """

    def __init__(self, context: JobContext, key: str, uses_any_url: bool = False) -> None:
        self._context = context
        self._key = key
        self._what = key.rpartition(".")[2]
        self._request = request = context.plan.request
        self._options = context.plan.recipe.evaluation
        self.backend = self._options.backend
        self._urls = {}
        if uses_any_url or self.backend == "server":
            self._urls = {"source": request.source_url, "export": request.export_url}
            if request.source_url and request.export_url:
                self.backend = "server"
        if self.backend == "transformers" or (self.backend == "auto" and why_not_vllm(context.plan, context.devices)):
            self._require_room()

    def backend_of(self, role: str) -> str:
        """Where "source" or "export" runs."""
        return "server" if self._urls.get(role) else self.backend

    def run(self, models: ModelPair, export: Path, work: Callable[[Open], Outcome]) -> Outcome:
        """Settles the backend and does the work. If a vLLM that was not asked for fails, transformers does it."""
        progress = self._context.progress
        if self.backend == "server":
            require_two_models(models, export)
        elif self.backend == "auto":
            reason = why_not_vllm(models.plan, self._context.devices)
            self.backend = "transformers" if reason else "vllm"
            place = f"transformers, not in vLLM. {reason}" if reason else "vLLM."
            progress.say(f"The {self._what} run in {place}")
        open_model = partial(self._open, models, export)
        try:
            return work(open_model)
        except _NoServer as failure:
            progress.warn(f"{failure} The {self._what} run in transformers instead.")
            self.backend = "transformers"
            self._require_room()
            return work(open_model)

    def _open(self, models: ModelPair, export: Path, role: str, cleanup: ExitStack) -> Any:
        request, source, devices = self._request, self._context.plan.source, self._context.devices
        if self.backend_of(role) == "server":
            return describe_server(str(self._urls[role]))
        if self.backend == "transformers":
            if role == "export":
                return models.whole_model(export)
            return load_whole(source, devices, request.trust_remote_code, warn=self._context.progress.warn)

        folder = export if role == "export" else source.path(".")
        server = serving(on_this_machine(request, devices), folder, role == "export", source=source)
        try:
            return describe_server(cleanup.enter_context(server))
        except RunError as error:
            # An export that vLLM cannot serve, where it serves the source, is a fault that no score may hide.
            if self._options.backend == "auto" and role == "source":
                raise _NoServer(f"vLLM could not serve the source. {error.problems[0].message}") from error
            raise

    def batch_size(self, on_a_cpu: int) -> int:
        """How many prompts transformers is given at once."""
        devices = self._context.devices
        if self._options.batch_size:
            return self._options.batch_size
        if devices.first.type == "cpu":
            return on_a_cpu
        # The free memory would give another batch, and so other scores, from one run to the next.
        return task_batch_size(self._context.plan, devices.memory_bytes(), len(devices.all))

    def settings(self) -> list[Any]:
        """All about the backend that a model's outputs depend on."""
        if self.backend != "vllm":
            return [self.backend]
        request = self._request
        # Installing another version rewrites the program.
        program = Path(find_engine(on_this_machine(request, self._context.devices)))
        installed = [str(program), program.stat().st_mtime_ns]
        return [self.backend, *installed, request.engine_args, request.tp, request.context]

    def _require_room(self) -> None:
        devices = self._context.devices
        needed = self._context.plan.source.tensor_bytes
        if devices.first.type == "cpu" or needed < devices.free_bytes():
            return
        message = (
            f"In transformers, {self._what} need the whole model in 16 bits: {in_bytes(needed)}, "
            f"where this job's GPUs have {in_bytes(devices.free_bytes())} free."
        )
        fix = f"Use more GPUs, or leave the {self._what} out and run them later with recipe.evaluation.backend=server."
        raise RequestError(Problem(self._key, message, fix))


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
    if len(devices.all) < request.tp * request.dp:
        return f"tp={request.tp} needs more GPUs than this job has."
    gpu = devices.profile()
    if gpu is None:
        return f"No GPU profile matches this machine's {devices.name}."
    refusals = [] if request.checkpoint else judge_variant(on_this_machine(request, devices), plan).refusals
    if refusals:
        return refusals[0].message
    in_16_bits = request.recipe.model_copy(update={"kv_cache": None})
    here = request.model_copy(update={"gpu": gpu, "recipe": in_16_bits})
    source_fit = Serving.as_released(here, plan.source, plan.condensed.anatomy).fit_on(request.tp, request.dp)
    if not source_fit.fits:
        return f"The source does not fit {gpu.name} with tp={request.tp} and a context of {source_fit.context:,}."
    return None


def on_this_machine(request: Request, devices: Devices) -> Request:
    """The request as one to serve with vLLM on these devices, which need not be the GPU that it names."""
    return request.model_copy(update={"engine": "vllm", "gpu": devices.profile() or request.gpu})
