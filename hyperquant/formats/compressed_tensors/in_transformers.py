"""What transformers cannot load in this format, beyond what conf/engines/ says. Most of it fails with no error."""

from collections.abc import Iterator, Sequence

from hyperquant.config import catalog
from hyperquant.config.catalog import Engine
from hyperquant.core.errors import Problem
from hyperquant.formats.compressed_tensors.layout import has_fp32_scales
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.layer import Layer
from hyperquant.planning.selection import Selection

_OR_ANOTHER_ENGINE = "or use engine=vllm."
_NESTED = "in a language model that is part of a larger one"
# Their releases stack the experts, yet it reads them one by one too.
_STACKED_EITHER_WAY = ("qwen3_5_moe", "qwen3_5_moe_text")
# In a quantized model it builds each of their experts as a module of its own, which no stack fills.
_NEVER_STACKED = ("llama4", "llama4_text")
_WITH_A_V_SCALE_OF_THEIR_OWN = ("mimo_v2_flash",)


def problems(engine: Engine, model: Checkpoint, layers: Sequence[Layer], selection: Selection) -> Iterator[Problem]:
    """Yields each reason why the engine, if it is transformers, would not load these layers as they are selected."""
    if engine.name != "transformers":
        return
    yield from _experts(model, [layer for layer in layers if layer.role == "experts"], selection)
    schemes = sorted(set(selection.stored.values()))
    for name in schemes:
        if model.dtype == "F16" and catalog.schemes()[name].scale != "float":
            message = f"transformers decodes {name} to BF16, and then fails in a model whose other weights are FP16."
            yield Problem("recipe.scheme", message, f"Start from a BF16 model, {_OR_ANOTHER_ENGINE}")
    if selection.kv_layers and model.model_type in _WITH_A_V_SCALE_OF_THEIR_OWN:
        message = "transformers would multiply this model's values by its KV-cache scales."
        yield Problem("recipe.kv_cache", message, f"Set recipe.kv_cache=null, {_OR_ANOTHER_ENGINE}")
    if not model.config.get("text_config") and not model.config.get("vision_config"):
        return
    if selection.kv_layers:
        message = f"transformers cannot load KV-cache scales {_NESTED}."
        yield Problem("recipe.kv_cache", message, f"Set recipe.kv_cache=null, {_OR_ANOTHER_ENGINE}")
    # transformers 5.27 loads these, and 5.19 does not.
    for name in schemes:
        if has_fp32_scales(catalog.schemes()[name]):
            message = f"transformers fails on the FP32 scales of {name} {_NESTED}."
            yield Problem("recipe.scheme", message, f"Use ptpc_fp8 or ptpc_int8, {_OR_ANOTHER_ENGINE}")


def _experts(model: Checkpoint, experts: list[Layer], selection: Selection) -> Iterator[Problem]:
    """It decodes experts while it stacks them, and takes one of the config's groups to hold for all of them."""
    if not experts:
        return
    schemes = {selection.stored.get(layer) for layer in experts}
    if model.model_type in _NEVER_STACKED:
        if None in schemes:
            message = "transformers leaves this model's experts unloaded unless they are quantized."
            yield Problem("recipe.exclude_layers", message, f"Quantize them too, {_OR_ANOTHER_ENGINE}")
        return
    if experts[0].is_stacked and schemes == {None}:
        return
    if experts[0].is_stacked and model.model_type not in _STACKED_EITHER_WAY:
        message = "transformers loads this model's experts only stacked in one tensor, and so only unquantized."
        yield Problem("recipe.exclude_layers", message, f"Exclude '*.experts', {_OR_ANOTHER_ENGINE}")
    elif len(schemes) > 1:
        message = "transformers takes one scheme for the experts of all blocks."
        yield Problem("recipe.layers", message, f"Give them all one scheme, {_OR_ANOTHER_ENGINE}")
    elif schemes == {None} and not all(map(_is_fp8, selection.stored.values())):
        message = "transformers leaves unquantized experts unloaded, unless the other layers are in FP8."
        yield Problem("recipe.exclude_layers", message, f"Quantize the experts too, {_OR_ANOTHER_ENGINE}")


def _is_fp8(scheme: str) -> bool:
    return catalog.schemes()[scheme].weights == "fp8_e4m3"
