"""Measures an export against its source. What is learnt about the source is cached."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache as once
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hyperquant.core import cache
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.result import Fidelity, Recovery
from hyperquant.evaluate import perplexity
from hyperquant.evaluate.fidelity import measure_fidelity
from hyperquant.formats.exporter import Exporter
from hyperquant.model.identity import identity
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.devices import fast_cpu_linear, free_gpu_memory
from hyperquant.runtime.loading import load_whole
from hyperquant.serve.server import describe_server, serving
from hyperquant.text.tokens import Sample, chat_tokens

if TYPE_CHECKING:
    from hyperquant.evaluate.tasks import Tasks

_GPU_BATCH = 16


class Evaluator:
    """Measures any of a job's exports, on the text and the `tasks` that its recipe names."""

    def __init__(self, context: JobContext, tasks: "Tasks | None") -> None:
        self._context = context
        self._tasks = tasks
        self._request = context.plan.request
        self._source = context.plan.source
        self._blocks = len(context.plan.anatomy.blocks)
        self._progress = context.progress
        self._options = context.plan.recipe.evaluation
        self.scores: dict[str, Any] = {}
        """Each sample's scores, for "source" and "export", once `recovery` has run."""

        # All text is read now, so that a fault in it does not wait until the model is quantized.
        if tasks and self._options.chat_template and not context.tokenizer.chat_template:
            raise RequestError(Problem("recipe.evaluation.chat_template", "The model has none.", "Set it to false."))
        self._windows = []
        if self._options.perplexity:
            self._windows = perplexity.read_windows(self._options.perplexity, context.tokenizer, self._options.limit)

    def fidelity(self, exporter: Exporter, export: Path, samples: list[Sample]) -> Fidelity:
        """How closely the export in this folder follows the source's predictions on the samples."""
        with self._progress.stage("Measuring fidelity", 2 * self._blocks) as step, fast_cpu_linear():
            samples = exporter.as_read(export, samples)
            source = exporter.source_logits(samples, step, cache_key=self._key(samples))
            return measure_fidelity(str(self._options.text), samples, source, exporter.logits(export, samples, step))

    def recovery(self, exporter: Exporter, export: Path) -> list[Recovery]:
        """Both models' scores, in each metric of each task and in perplexity."""
        rows = []
        if self._tasks:
            from hyperquant.evaluate.harness import recoveries

            for role in ("source", "export"):
                self.scores[role] = self._task_scores(self._tasks, role, exporter, export)
            rows += recoveries(self._tasks, self.scores["source"], self.scores["export"])
        if self._options.perplexity:
            windows = exporter.as_read(export, self._windows)
            score_source = partial(self._window_scores, "source", windows, exporter.source_logits)
            of_source = cache.cached("perplexity", self._key(windows), score_source)
            of_export = self._window_scores("export", windows, partial(exporter.logits, export))
            rows.append(perplexity.perplexity_recovery(self._options.perplexity, of_source, of_export))
        return rows

    def _window_scores(self, role: str, windows: list[Sample], logits: Callable[..., Any]) -> list[float]:
        with self._progress.stage(f"Measuring the {role}'s perplexity", self._blocks) as step, fast_cpu_linear():
            return perplexity.window_scores(windows, logits(windows, step))

    def _task_scores(self, tasks: "Tasks", role: str, exporter: Exporter, export: Path) -> dict[str, Any]:
        from hyperquant.evaluate.harness import score_task

        scores = {}
        with ExitStack() as cleanup:
            # If all of its scores are cached, the model is never loaded.
            model = once(partial(self._load, cleanup, role, exporter, export))

            def score(name: str) -> Any:
                with self._progress.stage(f"Scoring the {role} on {name}"):
                    return score_task(model(), name, tasks.tasks[name], self._options)

            for name in tasks.tasks:
                # What a running server holds can change without our knowing.
                if role == "export" or self._options.backend == "server":
                    scores[name] = score(name)
                else:
                    key = self._key(tasks.key(name, self._options), self._task_settings())
                    scores[name] = cache.cached("scores", key, partial(score, name))
            model.cache_clear()
        # The next model needs this one's memory.
        free_gpu_memory()
        return scores

    def _load(self, cleanup: ExitStack, role: str, exporter: Exporter, export: Path) -> Any:
        """The source or the export as lm-eval takes it. A server that is started for it ends with `cleanup`."""
        from hyperquant.evaluate.backends import InProcess, Served

        request = self._request
        if self._options.backend == "transformers":
            if role == "source":
                model = load_whole(self._source, self._context.devices, request.trust_remote_code)
            else:
                model = exporter.whole_model(export)
            return InProcess(model, tokenizer=self._context.tokenizer, batch_size=self._batch_size())

        url = getattr(request, f"{role}_url")
        if self._options.backend == "vllm":
            folder = export if role == "export" else self._source.path(".")
            in_vllm = request.model_copy(update={"engine": "vllm"})
            url = cleanup.enter_context(serving(in_vllm, folder, quantized=role == "export"))
        server = describe_server(url)
        length = server.context or request.context or self._context.plan.fit.context
        return Served(
            server.url, server.model, length, self._source, self._options.chat_template, request.trust_remote_code
        )

    def _batch_size(self) -> int:
        if self._options.batch_size:
            return self._options.batch_size
        if self._context.devices.first.type == "cpu":
            return 1
        return _GPU_BATCH

    def _task_settings(self) -> list[Any]:
        """All that a task's scores depend on, beyond the model and the task."""
        request = self._request
        options = self._options
        settings: list[Any] = [options.limit, options.backend, self._batch_size(), metadata.version("lm-eval")]
        if options.chat_template:
            # A template may print today's date.
            settings.append(chat_tokens([{"role": "user", "content": ""}], self._context.tokenizer, date=None))
        if options.backend == "vllm":
            settings.append([request.engine_path, request.engine_args, request.tp, request.context])
        return settings

    def _key(self, *settings: Any) -> list[Any]:
        return [identity(self._source), self._context.devices.name, cache.versions(), *settings]
