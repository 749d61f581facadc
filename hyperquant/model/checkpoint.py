"""A checkpoint as its config and tensor headers describe it."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from hyperquant.core.errors import Problem, RequestError, RunError
from hyperquant.model.change import Change
from hyperquant.model.family import Family, family_of, family_of_model
from hyperquant.model.files import (
    ADAPTER_CONFIG,
    CONFIG,
    MODELOPT_CONFIG,
    holds_only_an_adapter,
    is_for_people,
    is_for_serving,
    linked_folder,
    remote_code,
    stamp_of,
)
from hyperquant.model.layer import Layer
from hyperquant.model.names import of_any_model

FLOATS = ("BF16", "F16", "F32")


@cache
def bits_of(dtype: str) -> int:
    """Bits in one element of a safetensors dtype such as BF16 or F8_E4M3."""
    match = re.search(r"\d+", dtype)
    if match is None:
        return 8  # BOOL takes a byte.
    return int(match[0])


class SourceChanged(RunError):
    """A model's file was saved again while it was being read."""

    def __init__(self, model: str, file: str) -> None:
        fix = "Wait until its training has saved it, or copy it to a folder of its own. Then run the command again."
        super().__init__(Problem("model", f"{file} of {model} changed while it was being read.", fix))


class UnsoundSource(RequestError):
    """A model holds values from which no export can be made."""


@dataclass(frozen=True)
class Tensor:
    """A tensor's header: its type, its shape and the file that holds it."""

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
class EncodedWeight:
    """How a checkpoint stores a matrix, or a stack of them: (codes - zero point) x scale x second scale.

    Those four, and `group_index`, are the names of stored tensors.
    """

    element: str
    """The type of a code, as a scheme names it."""
    shape: tuple[int, ...]
    """Once it is decoded."""
    codes: str
    scale: str
    block: tuple[int, int]
    """The rows and columns of codes that share a scale. The last blocks may be short."""
    zero_point: str | None = None
    group_index: str | None = None
    """It gives each column's group, where a group's columns do not lie side by side."""
    second_scale: str | None = None
    """It is one number, or one for each row."""
    second_scale_divides: bool = False
    scale_type: str = "e8m0"
    """How a scale is read that is stored as a plain byte."""
    packing: str = "offset"
    """How a word holds 4-bit integers: in "order", in Quark's "reorder", or in order with an "offset" of 8."""
    by_columns: bool = False
    """Whether the codes, scales and zero points have a row for each input."""
    packs_inputs: bool = False
    """Whether a word of such codes holds those of eight inputs, and not of eight outputs."""
    zero_point_offset: int = 0
    """What is added to each 4-bit zero point as it is stored."""
    is_transposed: bool = False
    """Whether each matrix of a stack is decoded as [in, out]."""
    title: str = ""
    scheme: str | None = None
    """For a source, the scheme in which an export can hold these very codes and scales, if there is one."""
    input_scale: str | None = None
    """The name of the static scale of its inputs, which that scheme may need. It divides if the second scale does."""

    @property
    def parts(self) -> list[str]:
        """The names of the stored tensors from which it is computed."""
        return [name for name in (self.codes, self.scale, self.zero_point, self.group_index, self.second_scale) if name]


@dataclass(frozen=True)
class Storage:
    """What the files of a quantized source hold."""

    tensors: dict[str, Tensor]
    weights: dict[str, EncodedWeight]
    """By their names in the expansion."""

    @cached_property
    def title(self) -> str:
        """Such as "block FP8 and FP4"."""
        return " and ".join(sorted({weight.title for weight in self.weights.values()}, key=str.lower))


@dataclass(frozen=True)
class Merge:
    """What a merged model is made of."""

    adapter: "Checkpoint"
    base: "Checkpoint"
    changes: dict[str, Change]
    """By their names in the merged model, the tensors that are not the base's."""
    adapters_files: dict[str, str]
    """By their names in the merged model, the files that are not the base's."""


@dataclass(frozen=True)
class Checkpoint:
    """A model's config, files and tensor headers. Making one reads no weights."""

    name: str
    """A hub id, or an absolute path."""
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    files: tuple[str, ...]
    revision: str | None = None
    folder: Path | None = None
    """Where the files are; None for a hub model that has not been downloaded."""
    file_format: str | None = None
    """For a model that is one file and not transformers' folder, the name of the format that reads it."""
    storage: Storage | None = None
    """For a quantized source. `config` and `tensors` are then those of its expansion: see model/expansion/."""
    merge: Merge | None = None
    """For an adapter with its base. `config`, `tensors` and `files` are then the merged model's: see model/adapter/."""
    stamps: dict[str, tuple[int, int] | None] = field(default_factory=dict, compare=False)
    """The size and the date that each file in its folder had when the headers were read."""

    def path(self, file: str) -> Path:
        """Where one of its files lies on this machine. A merged model's own folder, ".", holds no weights.

        Raises SourceChanged if the file is no longer the one whose header was read.
        """
        assert self.folder is not None, "the checkpoint has not been downloaded"
        if self.merge is None:
            if file in self.stamps and not is_for_people(file) and stamp_of(self.folder / file) != self.stamps[file]:
                raise SourceChanged(self.name, file)
            return self.folder / file
        if file in (".", CONFIG):
            return linked_folder(self.config, {name: self.path(name) for name in self.auxiliary_files}) / file
        if file in self.merge.adapters_files:
            return self.merge.adapter.path(self.merge.adapters_files[file])
        return self.merge.base.path(file)

    @property
    def is_adapter(self) -> bool:
        """Whether it is an adapter by itself. `config` is then its adapter_config.json."""
        return holds_only_an_adapter(self.files)

    @property
    def parts(self) -> tuple["Checkpoint", ...]:
        """The folders or repositories that it is read from: an adapter and its base, or else itself."""
        if self.merge:
            return self.merge.adapter, self.merge.base
        return (self,)

    @property
    def config_files(self) -> list[str]:
        """The files from which `config` is read."""
        beside = [file for file in self.files if file == MODELOPT_CONFIG]
        return [ADAPTER_CONFIG if self.is_adapter else CONFIG, *beside]

    def setting(self, *keys: str) -> Any:
        """The value of the first of these config keys that is set, or None. The language model's own come first."""
        places = [self._text_config, self.config]
        if self.family:
            places.append(self.family.defaults)
        for place in places:
            for key in keys:
                if place.get(key) is not None:
                    return place[key]
        return None

    def size(self, *keys: str) -> int:
        """A width or a count from the config, for an estimate. It is 0 if none of these keys is set."""
        return self.setting(*keys) or 0

    @property
    def experts_per_token(self) -> int | None:
        """How many of a block's experts the router chooses for each token, if the config says."""
        chosen = self.setting(*of_any_model("experts_per_token"))
        # Hunyuan lists it for each block.
        counts = chosen if isinstance(chosen, list) else [chosen]
        return max((count for count in counts if isinstance(count, int) and count > 0), default=None)

    @cached_property
    def family(self) -> Family | None:
        """The family of its language model, if one has a file."""
        return family_of_model(self.config.get("model_type"), self._text_config.get("model_type"))

    @property
    def model_type(self) -> str:
        return str(self.config.get("model_type"))

    @property
    def full_type(self) -> str:
        """Its model type, followed by that of a language model inside it, as in "llava/qwen2"."""
        inner = self._text_config.get("model_type")
        return f"{self.model_type}/{inner}" if inner else self.model_type

    @property
    def blocks_sharing_kv(self) -> range:
        """The last blocks, if they use the keys and values of earlier ones."""
        if not (self.family and self.family.blocks_sharing_kv and self.block_count):
            return range(0)
        return range(self.block_count - self.size(self.family.blocks_sharing_kv), self.block_count)

    @property
    def built_as(self) -> str:
        """The model type under which transformers knows this architecture."""
        family = family_of(self.model_type)
        return family.built_as.get(self.model_type, self.model_type) if family else self.model_type

    @property
    def block_count(self) -> int | None:
        """How many blocks the config calls for."""
        count: int | None = self.setting("num_hidden_layers", "n_layer", "num_layers")
        if count is None and self.setting("layers_block_type"):
            return len(self.setting("layers_block_type"))
        return count

    @property
    def longest_input(self) -> int | None:
        """The most tokens that it takes at once. A config that stretches RoPE need not have raised its limit too."""
        stated = self.setting("max_position_embeddings", "n_positions")
        scaling = self.setting("rope_scaling", "rope_parameters")
        if not stated or not isinstance(scaling, dict) or not isinstance(scaling.get("factor"), int | float):
            return stated or None
        # Gemma 3's limit is already stretched, and Llama 3's factor applies only to the lowest frequencies.
        kind = scaling.get("rope_type", scaling.get("type"))
        if kind == "llama3" or self.setting("model_type") in ("gemma3", "gemma3_text"):
            return int(stated)
        return int(max(stated, scaling["factor"] * scaling.get("original_max_position_embeddings", stated)))

    @cached_property
    def block_kinds(self) -> list[str]:
        """Each block's kind, such as "sliding_attention" or "mamba". It is empty if the config tells no kinds apart."""
        blocks = range(self.block_count or 0)
        if listed := self.setting("layer_types", "layers_block_type"):
            return list(listed)
        if letters := self.setting("hybrid_override_pattern"):
            return [{"M": "mamba", "E": "moe", "-": "mlp"}.get(letter, "attention") for letter in letters]
        if period := self.setting("full_attention_interval"):
            return ["linear_attention" if (block + 1) % period else "attention" for block in blocks]
        if linear := (self.setting("linear_attn_config") or {}).get("kda_layers"):
            return ["linear_attention" if block + 1 in linear else "attention" for block in blocks]
        return ["sliding_attention" if slides else "attention" for slides in self.setting("hybrid_layer_pattern") or ()]

    @cached_property
    def compression_ratios(self) -> list[int]:
        """For DeepSeek V4: how many tokens share an entry in each block's compressed cache, or 0 where it has none."""
        rates = self.setting("compress_rates")
        return [rates.get(kind, 0) for kind in self.block_kinds] if rates else self.setting("compress_ratios") or []

    def kv_heads_in(self, block: int) -> int:
        """How many heads of keys a block's attention has."""
        slides = self.block_kinds[block : block + 1] == ["sliding_attention"]
        own = "swa_num_key_value_heads" if slides else "num_global_key_value_heads"
        heads = self.size(own, "num_key_value_heads", "num_attention_heads") or 1
        return 1 if self.setting("multi_query") else heads

    @property
    def is_tied(self) -> bool | None:
        """Whether the head and the embedding are one matrix, or None if the config does not say.

        As in the engines, the outer config wins over the language model's.
        """
        tied: bool | None = self.config.get("tie_word_embeddings")
        if tied is None:
            tied = self.setting("tie_word_embeddings")
        return tied

    @property
    def auxiliary_files(self) -> list[str]:
        """The files beside the weights that an export keeps. conf/kept_files.yaml says which."""
        if self.file_format:
            return []
        if self.merge:
            return [file for file in self.files if file != CONFIG]
        kept = [file for file in self.files if is_for_serving(file) or is_for_people(file)]
        return kept + remote_code(self.files, self.folder)

    @property
    def defining_files(self) -> list[str]:
        """The files that decide what the model computes."""
        if self.file_format:
            return self.weight_files
        return [*self.config_files, *self.weight_files]

    @property
    def stored_tensors(self) -> dict[str, Tensor]:
        """The tensors as its files hold them. For a merged model, they are the base's."""
        if self.merge:
            return self.merge.base.stored_tensors
        return self.storage.tensors if self.storage else self.tensors

    @property
    def encoded_weights(self) -> dict[str, EncodedWeight]:
        """Those of its `tensors` that are computed as they are read."""
        return self.storage.weights if self.storage else {}

    def stored_for(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Those of its `stored_tensors` from which these tensors are read."""
        if self.merge:
            return self.merge.base.stored_for(name for name in names if name in self.merge.base.tensors)
        encoded = self.encoded_weights
        parts = (encoded[name].parts if name in encoded else [name] for name in names)
        return {part: self.stored_tensors[part] for part in chain.from_iterable(parts)}

    def stored_bytes_of(self, layer: Layer) -> int:
        """The bytes that one layer's weights and scales take in its files."""
        stored = sum(tensor.bytes for tensor in self.stored_for([layer.tensor]).values())
        return stored * layer.elements // self.tensors[layer.tensor].elements

    def is_computed(self, name: str) -> bool:
        """Whether this tensor is expanded or merged as it is read, and so lies in no file."""
        return name in self.encoded_weights or (self.merge is not None and name in self.merge.changes)

    @cached_property
    def stored_bytes(self) -> int:
        """The size of its tensors in its files. `tensor_bytes` is their size once they are read."""
        return sum(tensor.bytes for tensor in self.stored_tensors.values()) + self._growth

    @cached_property
    def weight_files(self) -> list[str]:
        return sorted({tensor.file for tensor in self.stored_tensors.values()})

    @cached_property
    def tensor_bytes(self) -> int:
        return sum(tensor.bytes for tensor in self.tensors.values())

    @cached_property
    def name_bytes(self) -> int:
        """The length of all of its tensors' names together."""
        return sum(map(len, self.tensors))

    @cached_property
    def parameters(self) -> int:
        return sum(tensor.elements for tensor in self.tensors.values())

    @cached_property
    def dtype(self) -> str:
        """The floating-point type that holds most of the weights."""
        bytes_by_type: Counter[str] = Counter()
        for tensor in self.tensors.values():
            bytes_by_type[tensor.dtype] += tensor.bytes
        return max(FLOATS, key=lambda dtype: bytes_by_type[dtype])

    def bytes_on_disk(self) -> int:
        """The size of its weight files, headers included."""
        return sum(self.path(file).stat().st_size for file in self.weight_files) + self._growth

    @property
    def _growth(self) -> int:
        """The bytes that a merged model has beyond its base's, for added tokens or a head of its own."""
        return self.tensor_bytes - self.merge.base.tensor_bytes if self.merge else 0

    @property
    def _text_config(self) -> dict[str, Any]:
        return self.config.get("text_config") or {}
