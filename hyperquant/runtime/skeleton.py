"""A transformers model without weights, which takes them one block at a time."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from hyperquant.core.errors import Problem, RunError, some
from hyperquant.core.memory import return_freed_memory
from hyperquant.model.anatomy import Anatomy, Layer
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.runtime.experts import split_fused_experts
from hyperquant.runtime.loading import model_class, read_config
from hyperquant.runtime.reader import TORCH_DTYPES


class Skeleton:
    """Tensors are named as an export names them: as the source does, but with one weight for each expert."""

    def __init__(
        self,
        source: Checkpoint,
        anatomy: Anatomy,
        device: torch.device,
        trust: bool,
        attention: str | None = None,
    ) -> None:
        self.device = device
        self.dtype = TORCH_DTYPES[source.dtype]
        config = read_config(source, trust)
        with init_empty_weights():
            self.model: Any = model_class(config).from_config(
                config, dtype=self.dtype, trust_remote_code=trust, attn_implementation=attention
            )
        self.model.eval().requires_grad_(False)
        targets = _targets(self.model, source)
        split_fused_experts(self.model)
        known = self.model.state_dict()
        for layer in anatomy.layers:
            if (expert := layer.expert) and targets[layer.tensor] not in known:
                experts = targets[layer.tensor].rpartition(".")[0]
                targets[f"{layer.name}.weight"] = f"{experts}.{expert[1]}.{expert[2]}.weight"
        if anatomy.head:
            head = self.model.get_output_embeddings()
            path = next(name for name, module in self.model.named_modules() if module is head)
            targets[f"{anatomy.head.name}.weight"] = f"{path}.weight"
        self._paths = {name: target for name, target in targets.items() if target in known}

        inside = next((self._paths[name] for name in anatomy.blocks[0] if name in self._paths), "")
        self._stack = inside.partition(".0.")[0]
        self.blocks: list[nn.Module] = list(self.model.get_submodule(self._stack))
        for name, buffer in self.model.named_buffers():
            self._assign(name, buffer.to(device))

    def module(self, layer: Layer) -> Any:
        if f"{layer.name}.weight" not in self._paths:
            message = f"{type(self.model).__name__} has no such layer."
            raise RunError(Problem(layer.name, message, "Add it to recipe.exclude_layers."))
        return self.model.get_submodule(self._paths[f"{layer.name}.weight"].rpartition(".")[0])

    def path(self, layer: Layer) -> str:
        """Its module's name in transformers, or its own if the model has no use for it."""
        return self._paths.get(f"{layer.name}.weight", layer.name).removesuffix(".weight")

    def path_in_block(self, layer: Layer) -> str:
        return self.path(layer).removeprefix(f"{self._stack}.{layer.block}.")

    def attention_operand(self, projection: Layer) -> nn.Module:
        """The module whose output attention reads: in models such as Qwen3, a norm after the projection."""
        parent = self.model.get_submodule(self._paths[f"{projection.name}.weight"].rsplit(".", 2)[0])
        norms = (getattr(parent, projection.leaf.replace("proj", word), None) for word in ("norm", "layernorm"))
        found: nn.Module = next((norm for norm in norms if norm is not None), self.module(projection))
        return found

    def value(self, name: str) -> torch.Tensor | None:
        """A tensor as the model holds it now, or None if the model has no use for it."""
        if name not in self._paths:
            return None
        module, _, attribute = self._paths[name].rpartition(".")
        value: torch.Tensor = getattr(self.model.get_submodule(module), attribute)
        return value

    def load_block(self, index: int, values: Mapping[str, torch.Tensor], device: torch.device | None = None) -> None:
        self._load(values, device or self.device)
        _require_loaded(
            [name for name, p in self.blocks[index].named_parameters(f"{self._stack}.{index}") if p.is_meta]
        )

    def load_ends(self, values: Mapping[str, torch.Tensor]) -> None:
        """All that lies outside the blocks: embedding, final norm and head."""
        self._load(values, self.device)
        head = self.model.get_output_embeddings()
        if head.weight.is_meta:
            head.weight = self.model.get_input_embeddings().weight
        parameters = self.model.named_parameters()
        _require_loaded([name for name, p in parameters if p.is_meta and not name.startswith(f"{self._stack}.")])

    def drop_block(self, index: int) -> None:
        self.blocks[index].to("meta")
        return_freed_memory()

    def _load(self, values: Mapping[str, torch.Tensor], device: torch.device) -> None:
        in_fp32 = self.model._keep_in_fp32_modules_strict or ()
        for name, value in values.items():
            if path := self._paths.get(name):
                dtype = torch.float32 if any(re.search(pattern, path) for pattern in in_fp32) else self.dtype
                self._assign(path, value.to(device, dtype if value.is_floating_point() else None))

    def _assign(self, path: str, value: torch.Tensor) -> None:
        parent, _, attribute = path.rpartition(".")
        module = self.model.get_submodule(parent)
        old = getattr(module, attribute)
        if old.shape != value.shape:
            message = f"It has the shape {list(value.shape)}, but config.json calls for {list(old.shape)}."
            raise RunError(Problem(path, message, "Check that the config belongs to these weights."))
        setattr(
            module,
            attribute,
            nn.Parameter(value, requires_grad=False) if isinstance(old, nn.Parameter) else value,
        )


def _targets(model: Any, source: Checkpoint) -> dict[str, str]:
    """The parameter that transformers loads each of the source's tensors into."""
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    known = model.state_dict()
    return {
        name: rename_source_key(name, renamings, converters, model.base_model_prefix, known)[0]
        for name in source.tensors
    }


def _require_loaded(missing: list[str]) -> None:
    if missing:
        message = "The model needs these weights, but the checkpoint does not have them."
        raise RunError(Problem(some(missing), message, "Check that the model loads in transformers."))
