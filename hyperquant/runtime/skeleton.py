"""A transformers model without weights, which takes them one block at a time."""

import re
from collections.abc import Iterable, Mapping
from copy import copy
from functools import cache
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_layers import MtpModel

from hyperquant.core.errors import Problem, RunError, some
from hyperquant.core.memory import return_freed_memory
from hyperquant.model.anatomy import Anatomy
from hyperquant.model.architecture import can_be_run
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.layer import Layer
from hyperquant.model.names import norm_tensor
from hyperquant.planning.plan import Plan
from hyperquant.runtime.attention_taps import CacheTaps, QueryTap
from hyperquant.runtime.experts import split_stacked_experts
from hyperquant.runtime.joined import part_again
from hyperquant.runtime.loading import model_class, read_config
from hyperquant.runtime.reader import TORCH_DTYPES


class Skeleton:
    """The model of a source. Tensors go by the source's names, but with one weight for each expert."""

    def __init__(
        self, source: Checkpoint, anatomy: Anatomy, trust: bool, device: torch.device, attention: str | None = None
    ) -> None:
        self.device = device
        self.dtype = TORCH_DTYPES[source.dtype]
        self.anatomy = anatomy
        self._query_tap = cache(QueryTap)
        self._cache_taps = cache(CacheTaps)
        self.model: Any = nn.Module()
        """It stays empty where there is no code for the model, and then has a use for no tensor."""
        self._paths: dict[str, str] = {}
        """For each tensor that the model has a use for, its name in transformers."""
        self.blocks: list[nn.Module] = []
        if not can_be_run(source, trust):
            return

        config = read_config(source, trust)
        with init_empty_weights():
            model = model_class(config).from_config(
                config, dtype=self.dtype, trust_remote_code=trust, attn_implementation=attention
            )
        self._take(model, source.tensors, get_model_conversion_mapping(model))
        self._stack = self._find_stack(anatomy)
        self.blocks = list(model.get_submodule(self._stack))
        for name, buffer in self.model.named_buffers():
            self._assign(name, buffer.to(device))

    @classmethod
    def of(cls, plan: Plan, device: torch.device, attention: str | None = None) -> "Skeleton":
        """The skeleton of a plan's source."""
        return cls(plan.source, plan.anatomy, plan.request.trust_remote_code, device, attention)

    def of_draft(self) -> "Skeleton | None":
        """The skeleton of the draft head, with this one's embedding and head, or None if transformers cannot run it."""
        if not self.anatomy.draft or not getattr(self.model.config.get_text_config(), "num_mtp_layers", None):
            return None

        try:
            with torch.device("meta"):
                model = MtpModel(self.model, 1)
        except ValueError:  # The config does not say what kind of block the head is.
            return None
        model._keep_in_fp32_modules_strict = self.model._keep_in_fp32_modules_strict
        draft = copy(self)
        draft._take(model, self.anatomy.draft, model.get_weight_conversions(self.model))
        is_whole = {name for name in model.state_dict() if name.startswith("layers.")} <= set(draft._paths.values())
        # Its copies of the embedding and the head are not read, as they are not in the engines.
        draft._paths = {name: path for name, path in draft._paths.items() if path.startswith("layers.")}
        return draft if is_whole else None

    def module(self, layer: Layer) -> Any:
        """The layer's module. Raises RunError if the model has no use for the layer."""
        if layer.weight_name not in self._paths:
            message = f"{type(self.model).__name__} has no such layer."
            raise RunError(Problem(layer.name, message, "Add it to recipe.exclude_layers."))
        return self.model.get_submodule(self.path(layer))

    def path(self, layer: Layer) -> str:
        """Its module's name in transformers, or its own if the model has no use for it."""
        return self._paths.get(layer.weight_name, layer.name).removesuffix(".weight")

    def path_in_block(self, layer: Layer) -> str:
        """Its module's name inside its block."""
        return self.path(layer).removeprefix(f"{self._stack}.{layer.block}.")

    def norm_in_block(self, reader: Layer) -> str:
        """The name, inside its block, of the module of the norm that this layer reads."""
        path = self._paths[norm_tensor(reader.name, reader.function.norm)]
        return path.removeprefix(f"{self._stack}.{reader.block}.").removesuffix(".weight")

    def attention_operands(self, projection: Layer) -> list[nn.Module]:
        """The modules whose output is what attention reads, or the engine caches, of this projection's."""
        layer = projection.within[0] if projection.within else projection
        attention = self.model.get_submodule(self.path(layer).rpartition(".")[0])
        if projection.projection in ("q", "q_b"):
            return [self._query_tap(attention)]
        family = self.anatomy.family
        if projection.projection == "kv_a" and family:
            return [module for name, module in attention.named_modules() if name in family.cached_norms]

        taps = self._cache_taps(attention)
        if projection.projection == "v":
            return [taps.values]
        # In some of Gemma 4's blocks, the keys' projection gives the values too.
        siblings = self.anatomy.layers_in(projection.block)
        if projection.projection == "k" and (projection.within or any(other.projection == "v" for other in siblings)):
            return [taps.keys]
        return [taps.keys, taps.values]

    def value(self, name: str) -> torch.Tensor | None:
        """A tensor as the model holds it now, or None if the model has no use for it."""
        if name not in self._paths:
            return None
        module, _, attribute = self._paths[name].rpartition(".")
        value: torch.Tensor = getattr(self.model.get_submodule(module), attribute)
        return value

    def as_loaded(self, name: str, value: torch.Tensor, device: torch.device) -> torch.Tensor:
        """A tensor on this device, in the type in which the model holds it."""
        if name not in self._paths:
            return value.to(device, self.dtype)
        if not value.is_floating_point():
            return value.to(device)
        in_fp32 = list(self.model._keep_in_fp32_modules_strict or ())
        if self.dtype == torch.float16:
            in_fp32 += self.model._keep_in_fp32_modules or ()
        return value.to(device, torch.float32 if _matches(self._paths[name], in_fp32) else self.dtype)

    def expects_no_use_for(self, name: str) -> bool:
        """Whether transformers knows that checkpoints of this model hold a tensor that it does not load."""
        return _matches(name, self.model._keys_to_ignore_on_load_unexpected)

    def parameters_without_source(self) -> list[str]:
        """The model's parameters and stored buffers, by their names in transformers, that no tensor fills."""
        filled = set(self._paths.values()) | self._left_empty
        unfilled = [name for name in self.model.state_dict() if name not in filled]
        return [name for name in unfilled if not _matches(name, self.model._keys_to_ignore_on_load_missing)]

    def load(self, values: Mapping[str, torch.Tensor], device: torch.device) -> None:
        """Gives the model those of these tensors that it has a use for."""
        for name, value in values.items():
            if name in self._paths:
                self._assign(self._paths[name], self.as_loaded(name, value, device))

    def load_block(self, index: int, values: Mapping[str, torch.Tensor], device: torch.device | None = None) -> None:
        """Gives a block its weights, on `device` or else on the skeleton's own."""
        self.load(values, device or self.device)
        _require_loaded(_unloaded(self.blocks[index], f"{self._stack}.{index}"))

    def load_outside(self, values: Mapping[str, torch.Tensor]) -> None:
        """Loads all that lies outside the blocks: embedding, final norm and head."""
        self.load(values, self.device)
        head = self.model.get_output_embeddings()
        if head.weight.is_meta:
            head.weight = self.model.get_input_embeddings().weight
        outside = [name for name in _unloaded(self.model, "") if not name.startswith(f"{self._stack}.")]
        _require_loaded([name for name in outside if name not in self._left_empty])

    def drop_block(self, index: int) -> None:
        """Frees a block's weights. The buffers that it computed itself stay, since no checkpoint has them."""
        block = self.blocks[index]
        stored = block.state_dict()
        computed = {name: buffer for name, buffer in block.named_buffers() if name not in stored}
        block.to("meta")
        for name, buffer in computed.items():
            self._assign(f"{self._stack}.{index}.{name}", buffer)
        return_freed_memory()

    def _take(self, model: Any, tensors: Iterable[str], conversions: list[Any]) -> None:
        """Makes this the skeleton's model, which is filled from these of the source's tensors."""
        self.model = model
        # transformers knows where a tensor goes only while the experts are as it built them.
        targets, self._left_empty = _targets(model, tensors, conversions, self.anatomy)
        family = self.anatomy.family
        split_stacked_experts(model, family is not None and family.keeps_gate_up_whole)
        model.eval().requires_grad_(False)
        self._paths = _paths(model, targets, self.anatomy)

    def _find_stack(self, anatomy: Anatomy) -> str:
        """The name of the model's list of blocks."""
        for name in anatomy.blocks[0]:
            if name in self._paths:
                return self._paths[name].partition(".0.")[0]
        return ""

    def _assign(self, path: str, value: torch.Tensor) -> None:
        parent, _, attribute = path.rpartition(".")
        module = self.model.get_submodule(parent)
        old = getattr(module, attribute)
        if old.shape != value.shape:
            message = f"It has the shape {list(value.shape)}, but config.json calls for {list(old.shape)}."
            raise RunError(Problem(path, message, "Check that the config belongs to these weights."))
        if isinstance(old, nn.Parameter):
            value = nn.Parameter(value, requires_grad=False)
        setattr(module, attribute, value)


def _targets(
    model: Any, tensors: Iterable[str], conversions: list[Any], anatomy: Anatomy
) -> tuple[dict[str, str], set[str]]:
    """The parameter that transformers loads each of the source's tensors into, and the parameters that stay empty.

    Those are a vision tower's that transformers would cut out of one tensor. No text passes through them.
    """
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    known = model.state_dict()
    targets = {}
    left_empty = set()
    parts: dict[str, list[str]] = {}
    outside = set(anatomy.outside) - anatomy.draft
    for name in tensors:
        target, matched = rename_source_key(name, renamings, converters, model.base_model_prefix, known)
        if target not in known and name in known:
            # As in transformers' loader, a tensor that has its parameter's name already keeps it.
            targets[name] = name
            continue
        converter = next((it for it in converters if matched in it.source_patterns), None)
        is_joined = converter and [type(it) for it in converter.operations] == [Concatenate]
        if converter and is_joined and name not in outside and target in known:
            if target not in parts:
                parts[target] = part_again(model, target, len(converter.source_patterns))
            targets[name] = parts[target][converter.source_patterns.index(str(matched))]
        elif matched is None or name not in outside:
            targets[name] = target
        elif converter:
            left_empty |= {target.replace(converter.target_patterns[0], piece) for piece in converter.target_patterns}
    return targets, left_empty


def _paths(model: Any, targets: dict[str, str], anatomy: Anatomy) -> dict[str, str]:
    """Adds each expert's own weights and the head to `targets`, and leaves out what the model lacks."""
    known = model.state_dict()
    paths = dict(targets)
    for layer in anatomy.layers:
        if layer.expert and layer.tensor in targets and targets[layer.tensor] not in known:
            experts = targets[layer.tensor].rpartition(".")[0]
            module = f"{experts}.{layer.expert.number}.{layer.expert.leaf}"
            paths[layer.weight_name] = f"{module}.weight"
            paths[layer.bias_name] = f"{module}.bias"
    head = model.get_output_embeddings()
    for name, candidate in model.named_modules():
        if anatomy.head and candidate is head:
            paths[anatomy.head.weight_name] = f"{name}.weight"
    return {name: path for name, path in paths.items() if path in known}


def _matches(name: str, patterns: Iterable[str] | None) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


def _unloaded(module: nn.Module, prefix: str) -> list[str]:
    return [name for name, parameter in module.named_parameters(prefix) if parameter.is_meta]


def _require_loaded(missing: list[str]) -> None:
    if missing:
        message = "The model needs these weights, but the checkpoint does not have them."
        raise RunError(Problem(some(missing), message, "Check that the model loads in transformers."))
