"""Measures an export against its source. What is learnt about the source is cached."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache as once
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hyperquant.core import cache
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.result import Fidelity, Recovery
from hyperquant.evaluate import perplexity
from hyperquant.evaluate.fidelity import measure_fidelity
from hyperquant.formats import Format
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.folder import read_folder
from hyperquant.runtime.devices import fast_cpu_linear, free_gpu_memory
from hyperquant.runtime.loading import load_whole
from hyperquant.runtime.source import Workbench
from hyperquant.serve.server import describe_server, serving
from hyperquant.text.tokens import Sample, chat_tokens

if TYPE_CHECKING:
    from hyperquant.evaluate.tasks import Tasks

_GPU_BATCH = 16


class Evaluator:
    def __init__(self, bench: Workbench, tasks: "Tasks | None") -> None:
        """Reads all text now, so that a fault in it does not wait until the model is quantized."""
        self._bench, self._tasks = bench, tasks
        self._source, self._progress = bench.plan.source, bench.progress
        self._options = options = bench.plan.recipe.evaluation
        if tasks and options.chat_template and not bench.tokenizer.chat_template:
            raise RequestError(Problem("recipe.evaluation.chat_template", "The model has none.", "Set it to false."))
        self._windows = (
            perplexity.read_windows(options.perplexity, bench.tokenizer, options.limit) if options.perplexity else []
        )
        self.scores: dict[str, Any] = {}

    def fidelity(self, writer: Format, export: Path, samples: list[Sample]) -> Fidelity:
        stage = self._progress.stage("Measuring fidelity", 2 * len(self._bench.plan.anatomy.blocks))
        with stage as step, fast_cpu_linear():
            samples = writer.as_read(export, samples)
            source = writer.source_logits(samples, step, cache_key=self._key(samples))
            return measure_fidelity(str(self._options.text), samples, source, writer.logits(export, samples, step))

    def recovery(self, writer: Format, export: Path) -> list[Recovery]:
        return [*self._task_recovery(writer, export), *self._perplexity_recovery(writer, export)]

    def _perplexity_recovery(self, writer: Format, export: Path) -> Iterator[Recovery]:
        if not self._options.perplexity:
            return
        windows = writer.as_read(export, self._windows)

        def score(role: str) -> list[float]:
            stage = self._progress.stage(f"Measuring the {role}'s perplexity", len(self._bench.plan.anatomy.blocks))
            with stage as step, fast_cpu_linear():
                if role == "source":
                    return perplexity.window_scores(windows, writer.source_logits(windows, step))
                return perplexity.window_scores(windows, writer.logits(export, windows, step))

        source = cache.cached("perplexity", self._key(windows), lambda: score("source"))
        yield perplexity.perplexity_recovery(self._options.perplexity, source, score("export"))

    def _task_recovery(self, writer: Format, export: Path) -> list[Recovery]:
        if self._tasks is None:
            return []
        from hyperquant.evaluate.harness import recoveries

        self.scores = {
            role: self._task_scores(writer, model, role)
            for role, model in (("source", self._source), ("export", read_folder(export)))
        }
        return recoveries(self._tasks, self.scores["source"], self.scores["export"])

    def _task_scores(self, writer: Format, checkpoint: Checkpoint, role: str) -> dict[str, Any]:
        from hyperquant.evaluate.harness import score_task

        tasks, options = self._tasks, self._options
        assert tasks is not None
        with ExitStack() as loaded:
            model = once(lambda: loaded.enter_context(self._backend(writer, checkpoint, role)))

            def score(name: str) -> Any:
                def run() -> Any:
                    with self._progress.stage(f"Scoring the {role} on {name}"):
                        return score_task(model(), name, tasks.tasks[name], options)

                # What a running server holds can change without our knowing.
                if role == "export" or options.backend == "server":
                    return run()
                return cache.cached("scores", self._key(tasks.key(name, options), self._task_settings()), run)

            scores = {name: score(name) for name in tasks.tasks}
            model.cache_clear()
        # The next model needs this one's memory.
        free_gpu_memory()
        return scores

    @contextmanager
    def _backend(self, writer: Format, checkpoint: Checkpoint, role: str) -> Iterator[Any]:
        from hyperquant.evaluate.backends import InProcess, Served

        bench, request, options = self._bench, self._bench.plan.request, self._options
        if options.backend == "transformers":
            if role == "source":
                model = load_whole(checkpoint, bench.devices, request.trust_remote_code)
            else:
                model = writer.reload(checkpoint).whole(bench.devices)
            yield InProcess(model, tokenizer=bench.tokenizer, batch_size=self._batch_size())
            return
        with ExitStack() as started:
            url = getattr(request, f"{role}_url")
            if options.backend == "vllm":
                in_vllm = request.model_copy(update={"engine": "vllm"})
                url = started.enter_context(serving(in_vllm, checkpoint.path("."), quantized=role == "export"))
            server = describe_server(url)
            context = server.context or request.context or bench.plan.fit.context
            yield Served(
                server.url, server.model, context, self._source, options.chat_template, request.trust_remote_code
            )

    def _batch_size(self) -> int:
        return self._options.batch_size or (1 if self._bench.devices.first.type == "cpu" else _GPU_BATCH)

    def _task_settings(self) -> list[Any]:
        request, options = self._bench.plan.request, self._options
        # A template may print today's date.
        template = options.chat_template and chat_tokens(
            [{"role": "user", "content": ""}], self._bench.tokenizer, date=None
        )
        engine = options.backend == "vllm" and [request.engine_path, request.engine_args, request.tp, request.context]
        return [options.limit, options.backend, self._batch_size(), template, engine, metadata.version("lm-eval")]

    def _key(self, *settings: Any) -> list[Any]:
        return [cache.identity(self._source), self._bench.devices.name, cache.versions(), *settings]
