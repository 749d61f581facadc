"""Loads a checkpoint's config and tokenizer with transformers. Remote code runs only if the user said so."""

from importlib.util import find_spec
from typing import Any

import transformers

from hyperquant.model.checkpoint import Checkpoint
from hyperquant.runtime.devices import Devices
from hyperquant.runtime.reader import TORCH_DTYPES

_MAMBA_CHUNK = 32


def read_config(checkpoint: Checkpoint, trust: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(checkpoint.path("."), trust_remote_code=trust)
    # Without Mamba's own kernels, the scan's memory grows with the square of its chunk: 4 GB for each
    # 256 tokens in Granite 4.0 H Small. The chunk's size does not change what is computed.
    if getattr(config, "mamba_chunk_size", 0) > _MAMBA_CHUNK and not find_spec("mamba_ssm"):
        config.mamba_chunk_size = _MAMBA_CHUNK
    return config


def read_tokenizer(checkpoint: Checkpoint, trust: bool) -> Any:
    # Where mistral_common is installed, transformers would prefer it, and lose the chat template.
    options = {"mistral_format": False} if {"tekken.json", "tokenizer.json"} <= set(checkpoint.files) else {}
    return transformers.AutoTokenizer.from_pretrained(checkpoint.path("."), trust_remote_code=trust, **options)


def load_whole(checkpoint: Checkpoint, devices: Devices, trust: bool, **options: Any) -> Any:
    config = read_config(checkpoint, trust)
    return model_class(config).from_pretrained(
        checkpoint.folder,
        config=config,
        dtype=TORCH_DTYPES[checkpoint.dtype],
        trust_remote_code=trust,
        **devices.placement(),
        **options,
    )


def model_class(config: Any) -> Any:
    """The auto class that builds the model as its checkpoint names it, vision tower and all."""
    if getattr(config, "vision_config", None) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM
