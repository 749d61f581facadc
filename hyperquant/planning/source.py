"""Opens the model that a request names, and says whether it can be quantized at all."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from hyperquant.config import catalog
from hyperquant.config.schema import Recipe, Request
from hyperquant.core.errors import Problem, RequestError, first_line, some
from hyperquant.core.locations import absolute
from hyperquant.core.units import in_bytes
from hyperquant.model import storage
from hyperquant.model.anatomy import Anatomy, anatomy_of
from hyperquant.model.architecture import other_purpose
from hyperquant.model.checkpoint import Checkpoint, EncodedWeight, Storage, Tensor
from hyperquant.model.expansion import declaration, expanded, without_storage
from hyperquant.model.expansion.declared import NoEqual, declared_layers
from hyperquant.model.folder import lone_config, read_model_config
from hyperquant.model.from_config import NEEDS_HEADERS, from_config, stand_in
from hyperquant.model.layer import Layer
from hyperquant.model.locate import open_model
from hyperquant.model.soundness import disagreements, require_readable_cards, storage_problems
from hyperquant.planning.patterns import Names
from hyperquant.planning.plan import Formats, Plan
from hyperquant.planning.released import copied_layers
from hyperquant.planning.selection import Selection, select

# Two schemes with the same bits differ by up to a few hundredths, in their scales and in the layers that they leave.
_SHARE_WORTH_MAKING = 0.95
ONLY_A_CONFIG = "The sizes are worked out from config.json, without any vision tower. A job needs the weights too."


@dataclass(frozen=True)
class OpenModel:
    """A model that can be quantized. It remembers what one plan has found out, for the next."""

    source: Checkpoint
    anatomy: Anatomy
    formats: Formats
    _selections: dict[str, tuple[Selection, list[Problem]]] = field(default_factory=dict)

    @cached_property
    def names(self) -> Names:
        return Names(self.anatomy)

    def select(self, recipe: Recipe) -> tuple[Selection, list[Problem]]:
        """The scheme that the recipe gives to each layer, and the mistakes in its patterns."""
        key = recipe.model_dump_json(exclude={"description", "algorithm", "calibration", "evaluation"})
        if key not in self._selections:
            self._selections[key] = select(recipe, self.anatomy, self.names)
        return self._selections[key]

    def plan(self, request: Request, selection: Selection) -> Plan:
        """The plan that gives these schemes to its layers."""
        return Plan(request, self.source, self.anatomy, selection, self.formats)


class OpenModels:
    """Opens each model once, however many requests name it."""

    def __init__(self) -> None:
        self._models: dict[tuple[object, ...], OpenModel] = {}

    def open(self, request: Request, formats: Formats) -> OpenModel:
        """The request's model. Raises RequestError if it cannot be read, or if no recipe could quantize it."""
        recipe = request.recipe
        key = (request.params, request.model, recipe.model, recipe.revision, recipe.base_model, recipe.base_revision)
        if key not in self._models:
            source = open_source(request, formats)
            anatomy = anatomy_of(source)
            if problems := _why_unquantizable(source, anatomy):
                raise RequestError(*problems)
            require_readable_cards(source)
            self._models[key] = OpenModel(source, anatomy, formats)
        return self._models[key]


def open_source(request: Request, formats: Formats) -> Checkpoint:
    """The facts of the request's model: a folder, a hub id, a format's single file, a config, or a size.

    A quantized model is given as its expansion, and an adapter as merged into its base.
    """
    if request.params and request.model:
        raise RequestError(Problem("params", "It stands in for a model, but model= is given too.", "Keep one."))
    if request.params:
        return stand_in(request.params)
    name = request.recipe.model
    if name is None:
        raise RequestError(Problem("model", "None is given.", "Add model=ID or model=FOLDER."))
    for entry in catalog.formats().values():
        if entry.reads_files and name.lower().endswith(str(entry.suffix)) and not absolute(name).is_dir():
            return formats[entry.name].read_source(absolute(name))
    if request.is_preview and (config := lone_config(absolute(name))):
        return _as_released(from_config(str(absolute(name)), read_model_config(config)))
    recipe = request.recipe
    return expanded(open_model(name, recipe.revision, recipe.base_model, recipe.base_revision))


def _as_released(model: Checkpoint) -> Checkpoint:
    """Gives a model that was read from its config the storage which that config declares."""
    config = declaration(model)
    if config is None:
        return model
    try:
        declared = declared_layers(config)
    except (NoEqual, AttributeError, LookupError, StopIteration, TypeError, ValueError) as error:
        message = f"The size of its weights cannot be told from its quantization_config: {first_line(error)}."
        raise RequestError(Problem(model.name, message, NEEDS_HEADERS)) from error
    names = Names(anatomy_of(model))

    def meant_by(*patterns: str) -> set[Layer]:
        # These layers have their family's names, and not the prefix of a model with a tower or a release's spelling.
        plain = (re.sub(r"language_model\\?\.", "", it).replace("block_sparse_moe", "mlp") for it in patterns)
        return names.find_all(plain)

    schemes = {layer: scheme for pattern, scheme in declared.schemes.items() for layer in meant_by(pattern)}
    if model.setting("expert_dtype") == "fp4":
        schemes |= {layer: "mxfp4_weight_only" for layer in schemes if layer.kind == "experts"}
    excluded = meant_by(*declared.excluded)
    tensors, weights = dict(model.tensors), {}
    for layer, name in schemes.items():
        if layer.is_ordinary and layer not in excluded:
            scheme, shape = catalog.schemes()[name], model.tensors[layer.tensor].shape
            size = storage.needed_bytes(scheme, math.prod(shape[:-1]), shape[-1], model.dtype)
            # Only its size matters, so one tensor stands for both its codes and its scales.
            tensors[layer.tensor] = Tensor("U8", (size,))
            stored = EncodedWeight(scheme.weights, shape, layer.tensor, layer.tensor, storage.block_of(scheme, shape))
            weights[layer.tensor] = replace(stored, title=name, scheme=name)
    return replace(model, config=without_storage(model.config), storage=Storage(tensors, weights))


def as_found(source: Checkpoint) -> dict[str, str | None]:
    """The recipe's keys that name exactly this source: absolute paths, and commits in place of branches."""
    found = {"model": source.name, "revision": source.revision}
    if source.merge:
        found |= {"base_model": source.merge.base.name, "base_revision": source.merge.base.revision}
    return found


def _why_unquantizable(source: Checkpoint, anatomy: Anatomy) -> list[Problem]:
    """The first kind of reason for which no recipe could quantize this model, if there is any."""
    if problems := list(storage_problems(source)):
        return problems
    if not anatomy.blocks or not anatomy.embedding or source.config.get("is_encoder_decoder"):
        fault, fix = "is not a decoder-only language model", "Name a model such as a Llama, Qwen or Granite."
    elif problem := other_purpose(source, anatomy):
        return [problem]
    elif anatomy.has_conv1d:
        fault, fix = "has GPT-2's Conv1D layers, which Quark does not quantize", "Name a model with linear layers."
    elif anatomy.unsplittable:
        fault = f"keeps its experts in a layout that hyperquant cannot split: {some(anatomy.unsplittable, 1)}"
        fix = "Use Quark's own scripts for it."
    else:
        return list(disagreements(source, anatomy))
    return [Problem("model", f"{source.name} {fault}.", fix)]


def gains_little(source: Checkpoint, export_bytes: int) -> bool:
    """Whether the source is quantized already, and an export of this size would be hardly any smaller, or larger."""
    return bool(source.encoded_weights) and export_bytes > _SHARE_WORTH_MAKING * source.stored_bytes


def size_warnings(plan: Plan) -> Iterator[str]:
    """Yields a warning if the export is larger than its source, or rounds it again for next to nothing."""
    source = plan.source
    if source.storage and gains_little(source, plan.export_bytes):
        comparison = "no smaller" if plan.export_bytes >= source.stored_bytes else "hardly smaller"
        cost = "" if copied_layers(plan).keys() >= plan.selection.schemes.keys() else ", and rounding again adds error"
        yield (
            f"An export of {in_bytes(plan.export_bytes)} is {comparison} than the source, which takes "
            f"{in_bytes(source.stored_bytes)} in {source.storage.title}{cost}. "
            "If your engine runs the source as it is, serve that."
        )
    elif plan.export_bytes > source.stored_bytes and not source.file_format:
        yield (
            f"In {plan.recipe.format.title}, the export takes {in_bytes(plan.export_bytes)}, which is larger than the "
            f"source: {plan.export_bytes / source.stored_bytes:.0%} of its size."
        )
