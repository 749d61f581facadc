"""All that the executor needs to know, decided before any weight is read."""

from dataclasses import dataclass
from functools import cached_property

from hyperquant.config import catalog
from hyperquant.config.schema import Recipe, Request
from hyperquant.core.cache import digest
from hyperquant.formats.gguf.layout import GgufLayout
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.planning import size
from hyperquant.planning.choices import Choices
from hyperquant.planning.fit import Fit, estimate_fit, kv_cache_of
from hyperquant.planning.selection import Selection


@dataclass(frozen=True)
class Plan:
    request: Request
    """With its recipe resolved: the model's full name and revision, and only patterns that match."""
    source: Checkpoint
    anatomy: Anatomy
    selection: Selection
    choices: Choices | None = None
    """For a recipe with a goal. The rest of the plan is then that of the smallest choice."""

    @property
    def recipe(self) -> Recipe:
        return self.request.recipe

    @property
    def needs_ranges(self) -> bool:
        """Whether any scale in the export comes from observed activations."""
        used = set(self.selection.schemes.values())
        static = any(scheme.static for name, scheme in catalog.schemes().items() if name in used)
        return static or bool(self.selection.kv_layers or self.selection.q_layers)

    @property
    def learning_algorithms(self) -> tuple[str, ...]:
        """Those that see the calibration text. clip is a step of gptq."""
        return tuple(name for name in self.recipe.algorithm if name not in ("rotation", "clip"))

    @property
    def needs_calibration(self) -> bool:
        if self.choices:
            return True
        if self.recipe.format == "gguf":
            return self.gguf.needs_importance
        return self.needs_ranges or bool(self.learning_algorithms)

    @cached_property
    def gguf(self) -> GgufLayout:
        return GgufLayout(self.source, self.anatomy, self.selection, str(self.recipe.scheme))

    @property
    def unties_head(self) -> bool:
        return size.unties_head(self.source, self.anatomy, self.recipe.algorithm, self.selection.schemes)

    @property
    def weights_key(self) -> str:
        """A digest of the recipe's keys that affect the weights."""
        return digest(self.recipe.model_dump_json(exclude={"description", "evaluation"}))

    def fit_on(self, tp: int) -> Fit:
        cache = kv_cache_of(self.source, self.anatomy, tp, in_fp8=bool(self.recipe.kv_cache))
        return estimate_fit(self.source, cache, self.export_bytes, self.request.gpu, tp, self.request.context)

    @cached_property
    def fit(self) -> Fit:
        return self.fit_on(self.request.tp)

    @cached_property
    def export_bytes(self) -> int:
        if self.recipe.format == "gguf":
            return self.gguf.bytes
        if self.recipe.format == "onnx":
            return size.onnx_bytes(self.source, self.anatomy, self.selection.schemes)
        tensors = size.export_tensors(self.source, self.anatomy, self.selection.schemes, self.unties_head)
        return size.file_bytes(tensors)
