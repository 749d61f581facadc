"""Measures an export against its source. What is learnt about the source is cached."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hyperquant.core import cache
from hyperquant.core.result import Fidelity, Recovery
from hyperquant.evaluate import perplexity
from hyperquant.evaluate.breakdown import broken_down
from hyperquant.evaluate.fidelity import compare_logits
from hyperquant.evaluate.scorer import Scorer
from hyperquant.formats.exporter import Exporter
from hyperquant.model.identity import identity
from hyperquant.runtime.context import JobContext
from hyperquant.runtime.cpu_products import fast_cpu_linear
from hyperquant.text.general import sample_kinds
from hyperquant.text.sources import text_source
from hyperquant.text.tokens import Sample

if TYPE_CHECKING:
    from hyperquant.evaluate.tasks import Tasks


class Evaluator:
    """Measures any of a job's exports, on the text and the `tasks` that its recipe names."""

    def __init__(self, context: JobContext, tasks: "Tasks | None") -> None:
        self._context = context
        self._source = context.plan.source
        self._blocks = len(context.plan.anatomy.blocks)
        self._progress = context.progress
        self._options = context.plan.recipe.evaluation
        self.scores: dict[str, Any] = {}
        """Each sample's scores, for "source" and "export", once `recovery` has run."""
        self._scorer = None
        if tasks:
            self._scorer = Scorer(context, tasks, self._key())

        # All text is read now, so that a fault in it does not wait until the model is quantized.
        self._windows = []
        if self._options.perplexity:
            self._windows = perplexity.read_windows(self._options.perplexity, context.tokenizer, self._options.limit)

    def fidelity(self, exporter: Exporter, export: Path, samples: list[Sample]) -> Fidelity:
        """How closely the export in this folder follows the source's predictions on the samples."""
        with self._progress.stage("Measuring fidelity", 2 * self._blocks) as step, fast_cpu_linear():
            samples, kinds = self._as_read_with_kinds(exporter, export, samples)
            source = exporter.source_logits(samples, step, cache_key=self._key(samples))
            comparison = compare_logits(samples, source, exporter.logits(export, samples, step))
            return broken_down(comparison, str(self._options.text), kinds, self._context.tokenizer)

    def recovery(self, exporter: Exporter, export: Path) -> list[Recovery]:
        """Both models' scores, in each metric of each task and in perplexity."""
        rows = []
        if self._scorer:
            rows += self._scorer.recoveries(exporter, export)
            self.scores = self._scorer.scores
        if self._options.perplexity:
            windows = exporter.as_read(export, self._windows)
            score_source = partial(self._window_scores, "source", windows, exporter.source_logits)
            of_source = cache.cached("perplexity", self._key(windows), score_source)
            of_export = self._window_scores("export", windows, partial(exporter.logits, export))
            rows.append(perplexity.perplexity_recovery(self._options.perplexity, of_source, of_export))
        return rows

    def _as_read_with_kinds(
        self, exporter: Exporter, export: Path, samples: list[Sample]
    ) -> tuple[list[Sample], list[str]]:
        """The samples as the export can be fed them, and the kind of each if the text has kinds."""
        text = text_source(self._context.plan.recipe, "evaluation")
        kinds = []
        if text:
            kinds = sample_kinds(text, self._context.tokenizer)
        if len(kinds) != len(samples):
            return exporter.as_read(export, samples), []
        # A format may drop a sample, so each is read alone.
        read_samples = []
        read_kinds = []
        for sample, kind in zip(samples, kinds, strict=True):
            for read in exporter.as_read(export, [sample]):
                read_samples.append(read)
                read_kinds.append(kind)
        return read_samples, read_kinds

    def _window_scores(self, role: str, windows: list[Sample], logits: Callable[..., Any]) -> list[float]:
        with self._progress.stage(f"Measuring the {role}'s perplexity", self._blocks) as step, fast_cpu_linear():
            return perplexity.window_scores(windows, logits(windows, step))

    def _key(self, *settings: Any) -> list[Any]:
        return [identity(self._source), self._context.devices.name, cache.versions(), *settings]
