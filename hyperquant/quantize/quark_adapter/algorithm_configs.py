"""Quark's config for each algorithm that it knows, as an export records it: with no layers named."""

from typing import Any

from quark.torch.quantization.config import config as quark

# The name of the list of blocks in what Quark's processors take for the model.
_BLOCKS = "layers"


def rotation(size: int) -> Any:
    nowhere: dict[str, list[Any]] = {"first_layer": [], "middle_layers": [], "last_layer": []}
    return quark.RotationConfig(scaling_layers=nowhere, rotation_size=size)


def online_rotation(size: int, layers: list[str]) -> Any:
    """The one config that names its layers. Quark's importer rotates their inputs."""
    nowhere: dict[str, list[Any]] = {"first_layer": [], "middle_layers": [], "last_layer": []}
    online = quark.OnlineRotationConfig(shared_parallel=False, online_rotation_layers=layers)
    return quark.RotationConfig(
        scaling_layers=nowhere, rotation_size=size, r1=True, online_r1_rotation=True, r2=False, online_config=online
    )


def smoothquant(alpha: float) -> Any:
    return quark.SmoothQuantConfig(model_decoder_layers=_BLOCKS, scaling_layers=[], alpha=alpha)


def autosmoothquant() -> Any:
    return quark.AutoSmoothQuantConfig(model_decoder_layers=_BLOCKS, scaling_layers=[])


def awq() -> Any:
    return quark.AWQConfig(model_decoder_layers=_BLOCKS, scaling_layers=[])


def gptq(damping: float) -> Any:
    return quark.GPTQConfig(model_decoder_layers=_BLOCKS, inside_layer_modules=[], damp_percent=damping)


def gptaq() -> Any:
    return quark.GPTAQConfig(model_decoder_layers=_BLOCKS, inside_layer_modules=[])


def qronos() -> Any:
    return quark.QronosConfig(model_decoder_layers=_BLOCKS, inside_layer_modules=[])
