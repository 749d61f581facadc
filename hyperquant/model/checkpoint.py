"""A checkpoint as its config and tensor headers describe it."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hyperquant.core.conf import read_conf

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
CARD = "README.md"
SOURCE_CARD = "README.source.md"
"""Where an export keeps the source's card, since it has one of its own."""
FLOATS = ("BF16", "F16", "F32")

_WEIGHT_FILE = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|gguf|onnx|onnx_data)(\.index\.json)?$")


def bits_of(dtype: str) -> int:
    """Bits in one element of a safetensors dtype such as BF16 or F8_E4M3."""
    match = re.search(r"\d+", dtype)
    return int(match[0]) if match else 8


def is_auxiliary(file: str) -> bool:
    """Tokenizer, templates, generation config, licence, code: all that an export keeps as it is."""
    top_level = "/" not in file or file.startswith("additional_chat_templates/")
    return top_level and file != CONFIG and not file.startswith(".") and not _WEIGHT_FILE.search(file)


def states_terms(file: str) -> bool:
    """A licence, a notice, or the source's card."""
    return bool(re.match(r"(?i)licen[sc]e|notice|readme\.source", name_in_export(file)))


def name_in_export(file: str) -> str:
    return SOURCE_CARD if file == CARD else file


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple[int, ...]
    file: str = ""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.elements * bits_of(self.dtype) // 8


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """A hub id, or the absolute path of a folder."""
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    files: tuple[str, ...]
    revision: str | None = None
    folder: Path | None = None
    """Where the files are; None for a hub model that has not been downloaded."""

    def path(self, file: str) -> Path:
        assert self.folder is not None, "the checkpoint has not been downloaded"
        return self.folder / file

    def setting(self, *keys: str) -> Any:
        """The first of these config keys that is set, for the language model if there are several parts."""
        text = self.config.get("text_config") or {}
        places = (text, self.config, read_conf("model_defaults").get((text or self.config).get("model_type"), {}))
        return next((place[key] for place in places for key in keys if place.get(key) is not None), None)

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def is_gguf(self) -> bool:
        return CONFIG not in self.files and self.name.lower().endswith(".gguf")

    @property
    def is_tied(self) -> bool:
        return self.setting("tie_word_embeddings") is True

    @property
    def auxiliary_files(self) -> list[str]:
        return [file for file in self.files if is_auxiliary(file) and not self.is_gguf]

    @property
    def defining_files(self) -> list[str]:
        return self.weight_files if self.is_gguf else [CONFIG, *self.weight_files]

    @cached_property
    def weight_files(self) -> list[str]:
        return sorted({tensor.file for tensor in self.tensors.values()})

    @cached_property
    def tensor_bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.tensors.values())

    @cached_property
    def parameters(self) -> int:
        return sum(tensor.elements for tensor in self.tensors.values())

    @cached_property
    def dtype(self) -> str:
        """The floating-point type that holds most of the weights."""
        return max(FLOATS, key=lambda dtype: sum(t.bytes for t in self.tensors.values() if t.dtype == dtype))

    def bytes_on_disk(self) -> int:
        return sum(self.path(file).stat().st_size for file in self.weight_files)
