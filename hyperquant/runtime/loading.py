"""Loads a checkpoint's config and tokenizer with transformers. Remote code runs only if the user said so."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import tokenizers
import torch
import transformers
from accelerate import init_empty_weights
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from hyperquant.model.architecture import is_built_in, own_tokenizer_class
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.expansion import STORAGE_KEYS
from hyperquant.model.files import PROCESSORS_TEMPLATE, TOKENIZER
from hyperquant.model.folder import read_json
from hyperquant.runtime.devices import Devices
from hyperquant.runtime.reader import TORCH_DTYPES, read_tensors

_LARGEST_FLOAT = 1e38
_PROBE = "Two  words, 3.14 and ünïcode.\n\tdef f(x): return x"


def read_config(checkpoint: Checkpoint, trust: bool) -> Any:
    """transformers' config of the checkpoint. For a quantized source it is that of the expansion."""
    config: Any
    if is_built_in(checkpoint):
        settings, _ = transformers.PreTrainedConfig.get_config_dict(checkpoint.path("."))
        for part in (settings, settings.get("text_config") or {}):
            part.pop("auto_map", None)
            # JSON has no infinity, and torch cannot clamp to the huge number that some releases write for it.
            if part.get("time_step_limit"):
                part["time_step_limit"] = [
                    math.inf if isinstance(it, float) and it > _LARGEST_FLOAT else it for it in part["time_step_limit"]
                ]
        built_in: Any = transformers.CONFIG_MAPPING[checkpoint.built_as]
        config = built_in.from_dict(settings | {"model_type": checkpoint.built_as})
    else:
        config = transformers.AutoConfig.from_pretrained(checkpoint.path("."), trust_remote_code=trust)
    if checkpoint.storage:
        for part in (config, config.get_text_config()):
            for key in STORAGE_KEYS:
                vars(part).pop(key, None)
    return config


def read_tokenizer(checkpoint: Checkpoint, trust: bool) -> Any:
    """The checkpoint's tokenizer, with its chat template."""
    folder = checkpoint.path(".")
    options = {"config": read_config(checkpoint, trust), "trust_remote_code": trust}
    # Where mistral_common is installed, transformers would prefer it, and lose the chat template.
    if "tekken.json" in checkpoint.files and TOKENIZER in checkpoint.files:
        options["mistral_format"] = False
    own_class = own_tokenizer_class(checkpoint)
    if own_class and trust:
        # With its config, transformers would convert the vocabulary itself, and get the special tokens wrong.
        loaded_class: Any = get_class_from_dynamic_module(own_class, folder)
        tokenizer = loaded_class.from_pretrained(folder)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options)
    if TOKENIZER in checkpoint.files and getattr(tokenizer, "is_fast", False):
        _cut_as_stored(tokenizer, tokenizers.Tokenizer.from_file(str(checkpoint.path(TOKENIZER))))
    if not getattr(tokenizer, "chat_template", None) and PROCESSORS_TEMPLATE in checkpoint.files:
        tokenizer.chat_template = read_json(checkpoint.path(PROCESSORS_TEMPLATE)).get("chat_template")
    return tokenizer


def _cut_as_stored(tokenizer: Any, stored: Any) -> None:
    """A class such as LlamaTokenizer takes only the vocabulary from tokenizer.json, and cuts text by its own rules."""
    stored.no_padding()
    stored.no_truncation()
    with suppress(Exception):  # Rules that do not suit the vocabulary may find no token at all.
        if tokenizer.encode(_PROBE, add_special_tokens=False) == stored.encode(_PROBE, add_special_tokens=False).ids:
            return
    for step in ("normalizer", "pre_tokenizer", "model", "decoder"):
        setattr(tokenizer.backend_tokenizer, step, getattr(stored, step))


def load_whole(
    source: Checkpoint, devices: Devices, trust: bool, warn: Callable[[str], None] = warnings.warn, **options: Any
) -> Any:
    """transformers' own model of a source, spread over the devices. It gets `options` too.

    `warn` is told if a part of it does not fit the GPUs.
    """
    config = read_config(source, trust)
    with init_empty_weights():
        architecture = type(model_class(config).from_config(config, trust_remote_code=trust))
    # Each weight is computed only when transformers moves it to its device, so main memory need not hold them all.
    unread = {name: _UnreadWeight(source, name) for name in source.tensors if source.is_computed(name)}
    model = architecture.from_pretrained(
        None,
        config=read_config(source, trust),
        state_dict=read_tensors(source, [name for name in source.tensors if name not in unread]) | unread,
        dtype=TORCH_DTYPES[source.dtype],
        # It would download code from the hub, and run the source on other kernels than the export.
        use_kernels=False,
        **devices.placement(),
        **options,
    )
    places = list(getattr(model, "hf_device_map", {}).values())
    if devices.first.type != "cpu" and (model.device.type == "cpu" or "cpu" in places or "disk" in places):
        warn(
            "The whole source does not fit the free memory of this job's GPUs, so some of it stays in main memory, "
            "which is many times slower. Free the GPUs, or use more of them."
        )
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


def use_generation_config(model: Any, checkpoint: Checkpoint) -> None:
    """Gives the model the checkpoint's settings for generating text, if it has any."""
    if "generation_config.json" in checkpoint.files:
        model.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint.path("."))


def model_class(config: Any) -> Any:
    """The auto class that builds the model as its checkpoint names it, vision tower and all."""
    if getattr(config, "vision_config", None) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
