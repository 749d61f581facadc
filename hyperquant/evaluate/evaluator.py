"""Measures an export against its source. What is learnt about the source is cached."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hyperquant.core import cache
from hyperquant.core.errors import Problem, RequestError
from hyperquant.core.measurements import Answers, Fidelity, Recovery, ServerCheck
from hyperquant.evaluate import perplexity
from hyperquant.evaluate.answers import Answerer
from hyperquant.evaluate.fidelity import compare_logits, graded, rerouted, sinks
from hyperquant.evaluate.server_check import check_server
from hyperquant.formats.exporter import ModelPair
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.cpu_products import fast_cpu_linear
from hyperquant.text.openers import usual_openers
from hyperquant.text.tokens import Sample, Text

if TYPE_CHECKING:
    from hyperquant.evaluate.tasks import Tasks


class Evaluator:
    """Measures any of a job's exports, on the text and the `tasks` that its recipe names."""

    def __init__(self, context: JobContext, tasks: "Tasks | None") -> None:
        self._context = context
        self._blocks = len(context.plan.anatomy.blocks)
        self._progress = context.progress
        self._options = context.plan.recipe.evaluation
        self.scores: dict[str, Any] = {}
        """Each sample's scores, for "source" and "export", once `recovery` has run."""
        self._scorer = None
        if tasks:
            from hyperquant.evaluate.scorer import Scorer  # It imports lm-eval, which is slow.

            self._scorer = Scorer(context, tasks)

        self._answerer = Answerer(context) if self._options.answers else None

        # All text is read now, so that a fault in it does not wait until the model is quantized.
        self._windows = []
        if self._options.perplexity:
            self._windows = perplexity.read_windows(self._options.perplexity, context.tokenizer, self._options.limit)

    def fidelity(self, models: ModelPair, export: Path, text: Text) -> Fidelity:
        """How closely the export in this folder follows the source's predictions on the text."""
        with self._progress.stage("Measuring fidelity", 2 * self._blocks, "fidelity") as step, fast_cpu_linear():
            text = _as_read(models, export, text)
            source, exported = models.both_outputs(export, text.samples, step)
            comparison = compare_logits(text.samples, source.logits, exported.logits)
            if source.drafts and exported.drafts:
                comparison = replace(comparison, drafts=(source.drafts, exported.drafts))
            fidelity = graded(comparison, str(self._options.text), text, self._context.tokenizer)
            if source.trace and exported.trace:
                found = sinks(source.trace, exported.trace, usual_openers(self._context.tokenizer))
                return fidelity.model_copy(update={"sinks": found, "rerouted": rerouted(source.trace, exported.trace)})
            return fidelity

    def recovery(self, models: ModelPair, export: Path) -> list[Recovery]:
        """Both models' scores, in each metric of each task and in perplexity."""
        rows = []
        if self._scorer:
            rows += self._scorer.recoveries(models, export)
            self.scores = self._scorer.scores
        if self._options.perplexity:
            windows = models.as_read(export, self._windows)
            score_source = partial(self._window_scores, "source", windows, models.source_logits)
            of_source = cache.cached("perplexity", self._context.key_for(windows), score_source)
            of_export = self._window_scores("export", windows, partial(models.logits, export))
            rows.append(perplexity.perplexity_recovery(self._options.perplexity, of_source, of_export))
        return rows

    def server(self, models: ModelPair, export: Path) -> ServerCheck | None:
        """Whether the server of export_url computes the export, or None if the request does not ask."""
        request = self._context.plan.request
        # Tasks on servers check both of them first, and a benchmark's server is only timed.
        if not request.export_url or request.bench.enabled or (self._scorer and self._options.backend == "server"):
            return None
        check = check_server(models, export)
        if check.holds != "unknown":
            return check
        if not self._context.tokenizer.chat_template:
            message = "Its log-probabilities cannot be compared, and answers are checked only with a chat template."
            raise RequestError(Problem("export_url", message, "Serve the export with vLLM or SGLang."))
        self._progress.say("The server's log-probabilities cannot be compared, so only its answers are checked.")
        answerer = self._answerer or Answerer(self._context)
        return check.model_copy(update={"answers": answerer.compare(models, export)})

    def answers(self, models: ModelPair, export: Path) -> Answers | None:
        """The form of both models' answers, if the recipe asks for it."""
        return self._answerer.compare(models, export) if self._answerer else None

    def _window_scores(self, role: str, windows: list[Sample], logits: Callable[..., Any]) -> list[float]:
        stage = self._progress.stage(f"Measuring the {role}'s perplexity", self._blocks, "fidelity")
        with stage as step, fast_cpu_linear():
            return perplexity.window_scores(windows, logits(windows, step))


def _as_read(models: ModelPair, export: Path, text: Text) -> Text:
    """The text as the export can be fed it. A format may drop a sample, so each is read alone."""
    read = [models.as_read(export, [sample]) for sample in text.samples]
    kept = text.only([number for number, samples in enumerate(read) if samples])
    return replace(kept, samples=[samples[0] for samples in read if samples])
