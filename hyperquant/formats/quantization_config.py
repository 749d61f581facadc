"""What the shared checks and the decoder ask of a checkpoint's `quantization_config`, however a format spells it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable
from dataclasses import replace
from typing import ClassVar

from hyperquant.config.catalog import Scheme, name_of
from hyperquant.model.checkpoint import Checkpoint, EncodedWeight, Tensor
from hyperquant.model.engine_names import EngineNames
from hyperquant.model.layer import Layer
from hyperquant.model.storage import bits

UNQUANTIZED = "unquantized"
CODES = ("weight", "weight_packed")
"""The ends that the name of a quantized layer's codes can have."""

_RESCALING = {"awq", "smooth", "autosmoothquant"}
_PARAMETERS_OF_QUANTIZATION = re.compile(
    r"[._](scales?|zero_point|qzeros|g_idx|weight_shape|input_rotation)(_2|_inv)?$|\.quant_|absmax$"
)


class QuantizationConfig(ABC):
    """Answers questions about a checkpoint's `quantization_config`, as the engines read it."""

    title: ClassVar[str]
    exclusions_key: ClassVar[str]
    """The key that lists the unquantized layers."""
    second_scale: ClassVar[str]
    """The end of the name of NVFP4's one scale for a whole layer."""

    algorithms: set[str]
    """The algorithms that were applied, each by the name of Quark's closest one."""
    rotated: bool
    """Whether the weights were rotated in a way that the export does not record, and so cannot be undone."""
    has_kv_cache: bool
    """Whether any layer's output goes into a quantized KV cache."""
    quantizes_attention = False
    """Whether attention itself runs in a quantized type."""

    @property
    def rescaled(self) -> bool:
        """Whether an algorithm changed the size of the weights' rows and columns."""
        return self.rotated or bool(self.algorithms & _RESCALING)

    @property
    def main_scheme(self) -> Scheme | None:
        """The scheme from which the others are overrides, where that matters to an engine."""
        return None

    @abstractmethod
    def caches(self, layer: Layer) -> bool:
        """Whether this layer's output goes into a quantized KV cache."""

    @abstractmethod
    def output_scale(self, layer: Layer) -> str | None:
        """The name that the scale would have with which attention holds the layer's output in FP8."""

    @abstractmethod
    def excludes(self, layer: str) -> bool:
        """Whether the named layer is listed as unquantized."""

    @abstractmethod
    def covers(self, layer: Layer) -> bool:
        """Whether the config has a scheme for this layer, which holds unless the layer is excluded."""

    @abstractmethod
    def layer_scheme(self, layer: str) -> Scheme | None:
        """How the named layer is declared to be stored, or None for a way that we do not know."""

    @abstractmethod
    def loaded_as(self, engine_names: EngineNames, layer: Layer) -> list[str]:
        """What the engine takes the layer for, under each of its names: a `title_of` a scheme, or UNQUANTIZED."""

    @abstractmethod
    def stored_tensors(self, scheme: Scheme, shape: tuple[int, ...], present: Container[str]) -> dict[str, Tensor]:
        """The tensors of a matrix in this scheme, by the end of their names. Those `present` settle any choice."""

    @abstractmethod
    def encoding(
        self, scheme: Scheme, shape: tuple[int, ...], present: Container[str], prefix: str = ""
    ) -> EncodedWeight:
        """How those tensors are decoded, where their names start with `prefix`."""


def title_of(scheme: Scheme | None) -> str:
    """Returns what a message calls the scheme."""
    return name_of(scheme) or "quantized"


def codes_suffix_in(suffixes: Iterable[str]) -> str | None:
    """Returns the one among the ends of a layer's names that is its weights', or None if it has no weights."""
    return next((suffix for suffix in suffixes if suffix in CODES), None)


def unpacked(checkpoint: Checkpoint, declared: QuantizationConfig | None) -> Checkpoint:
    """Returns the checkpoint's headers as if it were not quantized: no scales, and each matrix at its full shape.

    `declared` is None for a format that is none of ours.
    """
    config = checkpoint.config.get("quantization_config")
    if not config:
        return checkpoint

    # GPTQ and AWQ say `bits`, and compressed-tensors `num_bits`.
    of_weights = {**config, "input_activations": None, "layer_quant_config": None}
    stated = re.search(r"'(?:num_)?bits': (\d+)", str(of_weights))
    other_bits = int(stated[1]) if stated else 4
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if _PARAMETERS_OF_QUANTIZATION.search(name):
            continue
        module, _, suffix = name.rpartition(".")
        if len(tensor.shape) != 2 or suffix not in (*CODES, "qweight"):
            tensors[name] = tensor
            continue
        rows, columns = tensor.shape
        scheme = declared.layer_scheme(module) if declared else None
        if tensor.dtype == "U8":
            # Other formats put two 4-bit values in a byte.
            columns = columns * 8 // (bits(scheme) if scheme else 4)
        elif tensor.dtype == "I32":
            columns *= 32 // (bits(scheme) if scheme else other_bits)
        is_codes = tensor.dtype in ("I32", "I8")
        if is_codes and declared and scheme and declared.encoding(scheme, (rows, columns), ()).by_columns:
            rows, columns = columns, rows
        tensors[f"{module}.weight"] = Tensor("BF16", (rows, columns), tensor.file)
    return replace(checkpoint, tensors=tensors)
