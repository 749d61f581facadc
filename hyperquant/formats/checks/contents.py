"""Pairs the tensors of an export with those of its source."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from hyperquant.config.catalog import Engine, Scheme, name_of
from hyperquant.core.errors import Problem
from hyperquant.formats.quantization_config import QuantizationConfig, codes_suffix_in, unpacked
from hyperquant.model.anatomy import Anatomy, anatomy_of
from hyperquant.model.checkpoint import Checkpoint, Tensor, bits_of
from hyperquant.model.layer import Layer
from hyperquant.model.names import common_name
from hyperquant.model.storage import INPUT_ROTATION, scale_suffix_in
from hyperquant.planning.selection import Selection


@dataclass(frozen=True)
class Quantized:
    """A layer that the export's config declares quantized."""

    name: str
    scheme: Scheme | None
    tensors: dict[str, Tensor]
    """What the export holds for it, by the last word of the name."""
    source: Layer | None
    shape: tuple[int, ...]
    """The matrix's, as the source has it or else as the packed weight implies."""

    @property
    def codes(self) -> str:
        """The name of the tensor that holds its weights."""
        return f"{self.name}.{codes_suffix_in(self.tensors)}"

    @property
    def has_unknown_inputs(self) -> bool:
        """Whether its activations are rounded, but not as in any scheme that we have a name for."""
        return bool(self.scheme and self.scheme.activations and not name_of(self.scheme))


@dataclass(frozen=True)
class ExportContents(ABC):
    """An export and, if it is known, its source. A subclass adds what only its format knows."""

    export: Checkpoint
    source: Checkpoint | None
    is_ours: bool = False
    """Our exports keep every file byte for byte; other tools save some through transformers."""
    source_layers: tuple[Layer, ...] | None = None
    """If `export` has only the tensors of a piece, the source's layers in that piece."""

    @property
    @abstractmethod
    def declared(self) -> QuantizationConfig:
        """What the export's `quantization_config` declares."""

    @abstractmethod
    def own_faults(self) -> Iterator[Problem]:
        """Yields the faults in what only this format stores."""

    @abstractmethod
    def loading_faults(self, engine: Engine) -> Iterator[Problem]:
        """Yields each reason why the engine would not load the export that only this format can have."""

    @cached_property
    def source_anatomy(self) -> Anatomy | None:
        """The source's layers and blocks, or None without a source."""
        return anatomy_of(self.source) if self.source else None

    @property
    def layers_in_source(self) -> tuple[Layer, ...]:
        """The source's layers that `export` should hold. Without a source there are none."""
        if self.source_layers is not None:
            return self.source_layers
        return self.source_anatomy.layers if self.source_anatomy else ()

    @cached_property
    def anatomy(self) -> Anatomy:
        """The export's layers and blocks, with each matrix in the shape that it had before quantization."""
        return anatomy_of(self.unpacked)

    @cached_property
    def stored_anatomy(self) -> Anatomy:
        """The export's blocks, and only those layers that hold floats."""
        return anatomy_of(self.export)

    @cached_property
    def modules(self) -> dict[str, dict[str, Tensor]]:
        """The export's tensors, by module and then by the last word of the name."""
        modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self.export.tensors.items():
            module, _, suffix = name.rpartition(".")
            modules[module][suffix] = tensor
        return dict(modules)

    @cached_property
    def quantized(self) -> list[Quantized]:
        """The layers that hold anything but a plain matrix."""
        source_layers = {common_name(layer.name): layer for layer in self.layers_in_source}

        found = []
        for name, tensors in self.modules.items():
            if not _holds_quantized_matrix(tensors):
                continue
            source = source_layers.get(common_name(name))
            shape = (source.rows, source.columns) if source else self.unpacked.tensors[f"{name}.weight"].shape
            found.append(Quantized(name, self.declared.layer_scheme(name), tensors, source, shape))
        return found

    @cached_property
    def rotated_inputs(self) -> set[str]:
        """The modules that hold a matrix by which their input is rotated."""
        return {name for name, tensors in self.modules.items() if INPUT_ROTATION in tensors}

    @cached_property
    def shared_rotations(self) -> list[str]:
        """The tensors in which some of Quark's own exports hold one such matrix for many layers."""
        return [name for name in self.export.tensors if f"shared_{INPUT_ROTATION}_" in name]

    @cached_property
    def declared_selection(self) -> tuple[tuple[Layer, ...], Selection]:
        """The layers that an engine's rules can judge, and how the export quantizes them."""
        declared = self.declared
        names = {layer.name: name_of(layer.scheme) for layer in self.quantized}
        # A layer in a format of unknown name cannot be judged, and must not pass for an excluded one.
        layers = tuple(layer for layer in self.anatomy.layers if layer.name not in names or names[layer.name])
        schemes = {layer: name for layer in layers if (name := names.get(layer.name))}
        kv_layers = tuple(layer for layer in layers if layer.is_dense and not layer.in_draft and declared.caches(layer))
        queries = tuple(layer for layer in layers if (layer.role, layer.projection) == ("attention", "q"))
        q_layers = queries if declared.quantizes_attention else ()
        return layers, Selection(schemes=schemes, kv_layers=kv_layers, q_layers=q_layers)

    def counterpart(self, source_name: str) -> str | None:
        """Returns the export's name for a source tensor, which may be packed or renamed, or None if it is lost."""
        names = (source_name, f"{source_name}_packed")
        for name in names:
            if name in self.export.tensors:
                return name
        for name in map(common_name, names):
            if name in self._renamed:
                return self._renamed[name]
        return None

    @cached_property
    def unpacked(self) -> Checkpoint:
        """The export's headers, as if it were not quantized."""
        return unpacked(self.export, self.declared)

    @cached_property
    def _renamed(self) -> dict[str, str]:
        return {common_name(name): name for name in self.export.tensors}


def names_in_source(export: Checkpoint, source: Checkpoint, anatomy: Anatomy) -> dict[str, str]:
    """For each of the export's tensors that another tool has renamed, returns its name in an export of ours."""
    modules = [name.rpartition(".")[0] for name in source.tensors]
    ours = {common_name(name): name for name in (*modules, *(layer.name for layer in anatomy.layers))}
    names = {}
    for name in export.tensors:
        module, _, suffix = name.rpartition(".")
        if ours.get(common_name(module), module) != module:
            names[name] = f"{ours[common_name(module)]}.{suffix}"
    return names


def _holds_quantized_matrix(tensors: dict[str, Tensor]) -> bool:
    weight = tensors.get(codes_suffix_in(tensors) or "weight")
    if weight is None or len(weight.shape) != 2:
        return False
    return scale_suffix_in(tensors) is not None or bits_of(weight.dtype) == 8 or weight.dtype == "I32"
