"""All that the executor needs to know, decided before any weight is read; and what a plan asks of a format."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from hyperquant.config import catalog
from hyperquant.config.catalog import Declaration, Engine, LayerKind, declarations
from hyperquant.config.schema import Recipe, Request
from hyperquant.core.cache import digest
from hyperquant.core.errors import Problem
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.architecture import can_be_run
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.engine_names import with_family_rules
from hyperquant.model.layer import Layer
from hyperquant.model.storage import needed_bytes
from hyperquant.planning import matrix, rules
from hyperquant.planning.capacity import Serving
from hyperquant.planning.choices import Choices
from hyperquant.planning.fit import Fit, Weights
from hyperquant.planning.online_rotation import rotatable_layers
from hyperquant.planning.patterns import Names
from hyperquant.planning.selection import Selection, condensed_layers, main_scheme


class FormatRules(ABC):
    """What a format can say without reading a weight. Its other methods are in formats/base.py.

    A plan that it is given may be `condensed`, so each layer counts as often as its `copies` says.
    """

    @abstractmethod
    def export_bytes(self, plan: "Plan") -> int:
        """Predicts the size of the export's weight files."""

    def stored_schemes(self, plan: "Plan") -> Mapping[Layer, str]:
        """How each quantized layer will be stored."""
        return plan.selection.stored

    def needs_calibration(self, plan: "Plan") -> bool:
        """Whether writing the export takes calibration text."""
        return plan.needs_ranges or plan.learns_from_text

    def problems(self, plan: "Plan") -> Iterator[Problem]:
        """Yields each reason why this model cannot be written as planned."""
        if any(layer.role in ("head", "router") for layer in plan.selection.stored):
            message = "In this format the head and the routers stay as they are."
            yield Problem("recipe.layers", message, "Leave them out.")

    def warnings(self, plan: "Plan") -> Iterator[str]:
        """Yields each way in which the export will differ from what the recipe asks."""
        yield from ()

    def missing_tools(self, plan: "Plan") -> list[Problem]:
        """The programs that the format needs and this machine lacks."""
        return []

    def choices(self, plan: "Plan", names: Names) -> Choices:
        """For a format with a `size_margin`: what a search may choose for the layers whose scheme is UNDECIDED."""
        raise NotImplementedError

    def read_source(self, path: Path) -> Checkpoint:
        """For a format that `reads_files`: the facts of a source that is one of its files."""
        raise NotImplementedError


Formats = Mapping[str, FormatRules]
"""The formats by name. They lie in a higher layer, so they are handed to the plan."""


def with_recipe(request: Request, **keys: object) -> Request:
    """The request with these keys of its recipe changed."""
    return request.model_copy(update={"recipe": request.recipe.model_copy(update=keys)})


@dataclass(frozen=True)
class Plan:
    """A request, with the facts of its model and the scheme of each layer."""

    request: Request
    """With its recipe resolved: the model's full name and revision, and only patterns that match."""
    source: Checkpoint
    anatomy: Anatomy
    selection: Selection
    formats: Formats
    choices: Choices | None = None
    """For a recipe with a goal. The rest of the plan is then that of the smallest choice."""

    @property
    def recipe(self) -> Recipe:
        return self.request.recipe

    @property
    def request_as_given(self) -> Request:
        """The resolved request, with its goal if it has one."""
        return self.choices.request if self.choices else self.request

    @cached_property
    def condensed(self) -> "Plan":
        """The same plan for rules and sizes, in which one expert stands for all that are like it. It cannot be run."""
        layers = condensed_layers(self.anatomy.layers, self.selection)
        if len(layers) == len(self.anatomy.layers):
            return self
        return replace(self, anatomy=replace(self.anatomy, layers=layers), selection=self.selection.among(layers))

    @cached_property
    def loader(self) -> Engine:
        """The request's engine, with the rules that it has for this format and this model."""
        return with_family_rules(self.request.loader, self.source)

    @property
    def is_emulated(self) -> bool:
        """Whether the engine only emulates any of it on the request's GPU."""
        return matrix.is_emulated(self.request, self.loader, self.condensed.selection.used_schemes)

    @cached_property
    def broken_rules(self) -> list[Problem]:
        """Each of the engine's rules that the export would break."""
        plan = self.condensed
        main = main_scheme(plan.source, plan.selection, plan.recipe.scheme, plan.loader) if plan.recipe.scheme else None
        subject = rules.Subject(plan.source, plan.anatomy.layers, plan.selection, plan.loader, plan.request.tp, main)
        return list(rules.check(subject))

    @property
    def obstacles(self) -> list[Problem]:
        """Those rules, and then the reasons why its format cannot hold it."""
        return [*self.broken_rules, *self.format_rules.problems(self.condensed)]

    @property
    def format_rules(self) -> FormatRules:
        return self.formats[self.recipe.format.name]

    @property
    def algorithms(self) -> list[Declaration]:
        """What each of the recipe's algorithms declares."""
        return [declarations()[name] for name in self.recipe.algorithm]

    @property
    def needs_ranges(self) -> bool:
        """Whether any scale in the export comes from observed activations."""
        is_static = any(scheme.static for scheme in catalog.schemes_among(set(self.selection.schemes.values())))
        return is_static or bool(self.selection.kv_layers or self.selection.q_layers)

    @property
    def learns_from_text(self) -> bool:
        """Whether an algorithm sees the calibration text."""
        return any(algorithm.needs_text for algorithm in self.algorithms)

    @property
    def needs_hessians(self) -> bool:
        return any(algorithm.needs_hessians for algorithm in self.algorithms)

    @property
    def needs_gradients(self) -> bool:
        return any(algorithm.needs_gradients for algorithm in self.algorithms)

    @property
    def guards_sinks(self) -> bool:
        """Whether experts are rounded with special care for first tokens, which become the attention sinks."""
        rounds_experts = any(layer.role == "experts" for layer in self.selection.schemes)
        return self.needs_gradients and rounds_experts and all(each.can_be_shared for each in self.algorithms)

    @property
    def balances_experts(self) -> bool:
        return any(algorithm.balances_experts for algorithm in self.algorithms)

    @property
    def pools_experts(self) -> bool:
        return any(algorithm.pools_experts for algorithm in self.algorithms)

    @property
    def feeds_errors_forward(self) -> bool:
        """Whether an algorithm rounds the weights, and has later ones make up for each error."""
        return not set(self.recipe.algorithm).isdisjoint(catalog.algorithm_stages()["error_feedback"])

    @property
    def rotates_inputs(self) -> bool:
        return any(algorithm.rotates_inputs for algorithm in self.algorithms)

    @cached_property
    def rotated_inputs(self) -> frozenset[Layer]:
        """The layers whose inputs the engine will rotate as it runs."""
        if not self.rotates_inputs:
            return frozenset()
        return rotatable_layers(self.request, self.source, self.selection.schemes)

    @property
    def changes_loaded_blocks(self) -> bool:
        """Whether an algorithm works on each block once it is loaded, in a way that depends on the layers' schemes."""
        return self.learns_from_text or self.rotates_inputs

    @property
    def unshared_part(self) -> str | None:
        """The format or algorithm that keeps workers from sharing this job, if there is one."""
        if not self.recipe.format.shares_work:
            return self.recipe.format.title
        for name, algorithm in zip(self.recipe.algorithm, self.algorithms, strict=True):
            if not algorithm.can_be_shared:
                return name
        return None

    @property
    def worker_count(self) -> int:
        """The processes that will write the export."""
        return 1 if self.unshared_part else self.request.workers or 1

    @property
    def rotates(self) -> bool:
        return any(algorithm.rotates for algorithm in self.algorithms)

    @cached_property
    def needs_calibration(self) -> bool:
        return self.choices is not None or self.format_rules.needs_calibration(self)

    @property
    def calibration_tokens(self) -> int:
        return self.recipe.calibration.all_samples * self.recipe.calibration.seq_len

    def used_by_a_token(self, layers: Iterable[Layer]) -> list[Layer]:
        """The layers that one token goes through, with the first expert once for each that the router chooses."""
        used = []
        for layer in layers:
            if layer.expert is None:
                used.append(layer)
            elif layer.expert.number == 0:
                used += [layer] * (self.source.experts_per_token or 1)
        return used

    @property
    def unties_head(self) -> bool:
        """Whether the export needs a head of its own, where the source has one matrix for head and embedding."""
        changes_head = self.rotates or self.anatomy.head in self.selection.schemes
        return changes_head and (self.anatomy.head_is_embedding or bool(self.source.is_tied))

    @property
    def weights_key(self) -> str:
        """A digest of the recipe's keys that affect the weights, and of the name that the engine gives their scales."""
        settings: object = self.recipe.model_dump_json(exclude={"description", "evaluation"})
        if self.kept_key or self.selection.unscaled_cache:
            settings = [settings, self.kept_key, bool(self.selection.unscaled_cache)]
        names = {self.recipe.scheme, *self.recipe.layers.values(), *self.selection.kept.values()}
        if any(scheme.has_fp8_groups for scheme in catalog.schemes_among(names)):
            return digest([settings, catalog.engine(self.request.engine).fp8_groups.scale])
        return digest(settings)

    @cached_property
    def kept_key(self) -> str | None:
        """A digest of the layers that stay as they were released, if any do. They depend on the engine and the GPU."""
        kept = self.condensed.selection.kept
        return digest({layer.name: scheme for layer, scheme in kept.items()}) if kept else None

    @property
    def can_run(self) -> bool:
        """Whether the job can run the model. Without that it can still round the weights, and verify them."""
        return can_be_run(self.source, self.request.trust_remote_code)

    def inputs_as(self, scheme: str, layers: LayerKind) -> str | None:
        """The scheme whose rounding of activations the request's engine and GPU apply to such layers, if any."""
        return matrix.inputs_as(self.loader, self.request.gpu, scheme, layers)

    @cached_property
    def weights(self) -> Weights:
        """The export's bytes, by how a server shares them out."""
        stored, schemes = self.condensed.selection.stored, catalog.schemes()

        @cache
        def quantized_bytes(scheme: str, rows: int, columns: int) -> int:
            if scheme not in schemes:
                return rows * columns * self.export_bytes // self.source.parameters
            return needed_bytes(schemes[scheme], rows, columns, self.source.dtype)

        def bytes_of(layer: Layer) -> int:
            return quantized_bytes(stored[layer], layer.rows, layer.columns) if layer in stored else 2 * layer.elements

        return Weights.of(self.export_bytes, self.condensed.anatomy.layers, bytes_of)

    @cached_property
    def serving(self) -> Serving:
        """The export, as the request's GPU and engine would serve it."""
        return Serving(self.request, self.source, self.condensed.anatomy, self.condensed.selection.stored, self.weights)

    @cached_property
    def fit(self) -> Fit:
        return self.serving.fit_on(self.request.tp, self.request.dp)

    @cached_property
    def export_bytes(self) -> int:
        return self.format_rules.export_bytes(self.condensed)
