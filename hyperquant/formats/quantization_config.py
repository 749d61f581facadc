"""What the shared checks and the decoder ask of a checkpoint's `quantization_config`, however a format spells it."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable
from typing import Any, ClassVar

from hyperquant.config.catalog import Scheme, name_of
from hyperquant.model.checkpoint import EncodedWeight, Tensor
from hyperquant.model.engine_names import EngineNames
from hyperquant.model.layer import Layer

UNQUANTIZED = "unquantized"
CODES = ("weight", "weight_packed")
"""The ends that the name of a quantized layer's codes can have."""

_RESCALING = {"awq", "smooth", "autosmoothquant"}


class QuantizationConfig(ABC):
    """Answers questions about `config`, a checkpoint's `quantization_config`, as the engines read it."""

    title: ClassVar[str]
    exclusions_key: ClassVar[str]
    """The key that lists the unquantized layers."""
    second_scale: ClassVar[str]
    """The end of the name of NVFP4's one scale for a whole layer."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config

    @property
    @abstractmethod
    def algorithms(self) -> set[str]:
        """The algorithms that were applied, each by the name of Quark's closest one."""

    @property
    @abstractmethod
    def rotated(self) -> bool:
        """Whether the weights were rotated in a way that the export does not record, and so cannot be undone."""

    @property
    def rescaled(self) -> bool:
        """Whether an algorithm changed the size of the weights' rows and columns."""
        return self.rotated or bool(self.algorithms & _RESCALING)

    @property
    @abstractmethod
    def has_kv_cache(self) -> bool:
        """Whether any layer's output goes into a quantized KV cache."""

    @abstractmethod
    def caches(self, layer: Layer) -> bool:
        """Whether this layer's does."""

    @property
    def quantizes_attention(self) -> bool:
        """Whether attention itself runs in a quantized type."""
        return False

    @property
    def main_scheme(self) -> Scheme | None:
        """The scheme from which the others are overrides, where that matters to an engine."""
        return None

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
    def encoding(self, scheme: Scheme, shape: tuple[int, ...], present: Container[str]) -> EncodedWeight:
        """How those tensors are decoded."""


def title_of(scheme: Scheme | None) -> str:
    """Returns what a message calls the scheme."""
    return name_of(scheme) or "quantized"


def codes_suffix_in(suffixes: Iterable[str]) -> str | None:
    """Returns the one among the ends of a layer's names that is its weights', or None if it has no weights."""
    return next((suffix for suffix in suffixes if suffix in CODES), None)
