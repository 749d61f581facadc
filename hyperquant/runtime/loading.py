"""Loads a checkpoint's config and tokenizer with transformers. Remote code runs only if the user said so."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.expansion import STORAGE_KEYS
from hyperquant.runtime.devices import Devices
from hyperquant.runtime.reader import TORCH_DTYPES, read_tensors

_MAMBA_CHUNK = 32


def read_config(checkpoint: Checkpoint, trust: bool) -> Any:
    """transformers' config of the checkpoint. For a quantized source it is that of the expansion."""
    config = transformers.AutoConfig.from_pretrained(checkpoint.path("."), trust_remote_code=trust)
    if checkpoint.storage:
        for part in (config, config.get_text_config()):
            for key in STORAGE_KEYS:
                vars(part).pop(key, None)
    # Without Mamba's own kernels, the scan's memory grows with the square of its chunk: 4 GB for each
    # 256 tokens in Granite 4.0 H Small. The chunk's size does not change what is computed.
    if getattr(config, "mamba_chunk_size", 0) > _MAMBA_CHUNK and not find_spec("mamba_ssm"):
        config.mamba_chunk_size = _MAMBA_CHUNK
    return config


def read_tokenizer(checkpoint: Checkpoint, trust: bool) -> Any:
    """The checkpoint's tokenizer."""
    # Where mistral_common is installed, transformers would prefer it, and lose the chat template.
    options = {}
    if "tekken.json" in checkpoint.files and "tokenizer.json" in checkpoint.files:
        options["mistral_format"] = False
    return transformers.AutoTokenizer.from_pretrained(checkpoint.path("."), trust_remote_code=trust, **options)


def load_whole(
    source: Checkpoint, devices: Devices, trust: bool, warn: Callable[[str], None] = warnings.warn, **options: Any
) -> Any:
    """transformers' own model of a source, spread over the devices. It gets `options` too.

    `warn` is told if a part of it does not fit the GPUs.
    """
    config = read_config(source, trust)
    with init_empty_weights():
        architecture = type(model_class(config).from_config(config, trust_remote_code=trust))
    model = architecture.from_pretrained(
        None,
        config=read_config(source, trust),
        state_dict=_state_dict(source),
        dtype=TORCH_DTYPES[source.dtype],
        **devices.placement(),
        **options,
    )
    places = list(getattr(model, "hf_device_map", {}).values())
    if devices.first.type != "cpu" and (model.device.type == "cpu" or "cpu" in places or "disk" in places):
        warn(
            "The whole source does not fit the free memory of this job's GPUs, so some of it stays in main memory, "
            "which is many times slower. Free the GPUs, or use more of them."
        )
    if source.family and source.family.widened_norms_fail:
        for name, parameter in model.named_parameters():
            if name.endswith("norm.weight"):
                parameter.data = parameter.data.to(TORCH_DTYPES[source.dtype])
    use_generation_config(model, source)
    return model


@dataclass(frozen=True)
class _UnreadWeight:
    """A weight that is computed as it is read, which transformers reads as it does one of safetensors' slices."""

    source: Checkpoint
    name: str

    def get_dtype(self) -> str:
        return self.source.tensors[self.name].dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        return read_tensors(self.source, [self.name])[self.name][index]


def _state_dict(source: Checkpoint) -> dict[str, Any]:
    """Each weight is computed only when transformers moves it to its device, so main memory need not hold them all."""
    plain = [name for name in source.tensors if not source.is_computed(name)]
    state: dict[str, Any] = read_tensors(source, plain)
    for name in filter(source.is_computed, source.tensors):
        state[name] = _UnreadWeight(source, name)
    return state


def use_generation_config(model: Any, checkpoint: Checkpoint) -> None:
    """Gives the model the checkpoint's settings for generating text, if it has any."""
    if "generation_config.json" in checkpoint.files:
        model.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint.path("."))


def model_class(config: Any) -> Any:
    """The auto class that builds the model as its checkpoint names it, vision tower and all."""
    if getattr(config, "vision_config", None) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
