"""Pairs the tensors of an export with those of its source."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from hyperquant.config.catalog import Scheme
from hyperquant.formats.quark.declaration import Declaration, scheme_of
from hyperquant.formats.quark.unpacked import unpacked
from hyperquant.model.anatomy import Anatomy, Layer, anatomy_of, common_name
from hyperquant.model.checkpoint import Checkpoint, Tensor, bits_of
from hyperquant.schemes.storage import stored_tensors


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

    def expected(self) -> dict[str, Tensor]:
        return stored_tensors(self.scheme, self.shape[0], self.shape[1], "F32") if self.scheme else {}


@dataclass(frozen=True)
class Contents:
    export: Checkpoint
    source: Checkpoint | None
    is_ours: bool = False
    """Our exports keep every file byte for byte; other tools save some through transformers."""

    @cached_property
    def declared(self) -> Declaration:
        return Declaration(self.export.config["quantization_config"])

    @cached_property
    def source_anatomy(self) -> Anatomy | None:
        return anatomy_of(self.source) if self.source else None

    @cached_property
    def modules(self) -> dict[str, dict[str, Tensor]]:
        modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self.export.tensors.items():
            module, _, suffix = name.rpartition(".")
            modules[module][suffix] = tensor
        return dict(modules)

    @cached_property
    def plain(self) -> list[Layer]:
        """The export's layers that hold ordinary floats."""
        layers = anatomy_of(self.export).layers
        return [layer for layer in layers if "weight_scale" not in self.modules.get(layer.name, {})]

    @cached_property
    def quantized(self) -> list[Quantized]:
        """The layers that hold anything but a plain matrix."""
        layers = self.source_anatomy.layers if self.source_anatomy else ()
        in_source = {common_name(layer.name): layer for layer in layers}
        implied = unpacked(self.export).tensors
        found = []
        for name, tensors in self.modules.items():
            weight, source = tensors.get("weight"), in_source.get(common_name(name))
            if (
                weight
                and len(weight.shape) == 2
                and ("weight_scale" in tensors or bits_of(weight.dtype) == 8 or weight.dtype == "I32")
            ):
                shape = (source.rows, source.columns) if source else implied[f"{name}.weight"].shape
                found.append(Quantized(name, scheme_of(self.declared.layer_config(name)), tensors, source, shape))
        return found

    def counterpart(self, source_name: str) -> str | None:
        """The export's tensor for one of the source's, even if Quark gave it transformers' name."""
        return source_name if source_name in self.export.tensors else self._renamed.get(common_name(source_name))

    @cached_property
    def _renamed(self) -> dict[str, str]:
        return {common_name(name): name for name in self.export.tensors}
