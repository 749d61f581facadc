"""Reads the headers of a checkpoint that was quantized elsewhere, and says whether it can be run beside its source."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from hyperquant.config.catalog import name_of
from hyperquant.core.errors import Problem, RequestError, some
from hyperquant.formats import all_formats
from hyperquant.formats.checks.contents import ExportContents
from hyperquant.formats.checks.structure import layout_faults
from hyperquant.model.anatomy import Anatomy, anatomy_of
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.expansion import declaration, expanded
from hyperquant.model.expansion.headers import NoReader
from hyperquant.model.names import common_name

_SEE_THE_LIST = "docs/evidence.md lists what can be measured."
_WEIGHT_ONLY_IN_MODELOPT = ("FP8_PB_WO", "W4A16_NVFP4")


@dataclass(frozen=True)
class Foreign:
    """A checkpoint that hyperquant did not make."""

    checkpoint: Checkpoint
    """As it is stored if there are `contents`, and else its expansion."""
    contents: ExportContents | None
    """For a checkpoint in a format and in schemes that we write too, which is decoded as our exports are."""
    title: str
    """How its layers are stored."""
    has_fp8_cache: bool
    rounds_inputs: bool = True


def open_foreign(stored: Checkpoint, source: Checkpoint) -> Foreign:
    """Returns the facts of the checkpoint, or raises RequestError if it cannot be run as it declares."""
    declared = declaration(stored)
    if not declared:
        message = "Its config declares no quantization."
        raise RequestError(Problem(stored.name, message, "Name the quantized checkpoint, and its source in --source."))

    if not isinstance(declared, dict):
        declared = {}
    settings = declared.get("quantization") or declared
    cache = settings.get("kv_cache_quant_algo") or settings.get("kv_cache_scheme")
    if cache and not _is_fp8(cache):
        raise _cannot_simulate(stored, "its KV cache")
    if any(not group.get("weights") for group in _groups(settings)):
        raise _cannot_simulate(stored, "the activations of a module that has no weights, such as attention,")
    contents = next(filter(None, (each.contents(stored, source) for each in all_formats().values())), None)
    unknown = [] if contents is None else [layer.name for layer in contents.quantized if layer.has_unknown_inputs]
    if unknown:
        raise _cannot_simulate(stored, f"the activations of {some(unknown, 1)}")
    if contents and contents.quantized and all(layer.scheme for layer in contents.quantized):
        names = {name_of(layer.scheme) or layer.scheme.weights for layer in contents.quantized if layer.scheme}
        foreign = Foreign(stored, contents, " and ".join(sorted(names)), contents.declared.has_kv_cache)
        anatomy = contents.anatomy
    else:
        foreign = _as_an_expansion(stored, settings, bool(cache))
        anatomy = anatomy_of(foreign.checkpoint)

    for difference in _differences(anatomy, anatomy_of(source)):
        message = f"{source.name} is not the source of {stored.name}: {difference}."
        raise RequestError(Problem("--source", message, "Name the model that the checkpoint was made from."))
    if foreign.contents:
        for layer in foreign.contents.quantized:
            for fault in layout_faults(foreign.contents.declared, layer):
                raise RequestError(fault)
    return foreign


def _cannot_simulate(stored: Checkpoint, what: str) -> RequestError:
    message = f"It rounds {what} in a way that hyperquant cannot simulate."
    return RequestError(Problem(stored.name, message, _SEE_THE_LIST))


def _as_an_expansion(stored: Checkpoint, settings: dict[str, Any], has_cache: bool) -> Foreign:
    try:
        checkpoint = expanded(stored)
    except NoReader as error:
        raise RequestError(replace(error.problems[0], where=stored.name, fix=_SEE_THE_LIST)) from error
    weights = checkpoint.encoded_weights.values()
    if not checkpoint.storage or not weights:
        raise RequestError(Problem(stored.name, "It holds no quantized weights.", _SEE_THE_LIST))

    # Only a scheme that we have a name for says how a layer's inputs are rounded.
    is_in_groups = settings.get("quant_method") == "compressed-tensors"
    if is_in_groups:
        is_unknown = any(group.get("input_activations") for group in _groups(settings))
    else:
        is_unknown = any(weight.element == "fp8_e4m3" and weight.scheme is None for weight in weights)
    if is_unknown:
        raise _cannot_simulate(stored, "its activations")
    is_weight_only = is_in_groups or str(settings.get("quant_algo")).upper() in _WEIGHT_ONLY_IN_MODELOPT
    return Foreign(checkpoint, None, checkpoint.storage.title, has_cache, rounds_inputs=not is_weight_only)


def _groups(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """The groups of a config in compressed-tensors' form. Its reader names what is wrong with any other value."""
    groups = settings.get("config_groups")
    return [group for group in groups.values() if isinstance(group, dict)] if isinstance(groups, dict) else []


def _is_fp8(cache: Any) -> bool:
    """A KV cache is declared by a word, or as compressed-tensors declares any tensor."""
    if isinstance(cache, dict):
        is_static = cache.get("strategy", "tensor") == "tensor" and not cache.get("dynamic")
        return is_static and (cache.get("type"), cache.get("num_bits")) == ("float", 8)
    return str(cache).lower() in ("fp8", "static")


def _differences(anatomy: Anatomy, of_source: Anatomy) -> Iterator[str]:
    """Yields a clause for each layer of the language model that only one of the two has, or that has two shapes."""
    theirs, ours = _shapes_in_blocks(anatomy), _shapes_in_blocks(of_source)
    for name in ours | theirs:
        if name not in ours or name not in theirs:
            yield f"only the {'source' if name in ours else 'checkpoint'} has {name}"
        elif ours[name] != theirs[name]:
            yield f"{name} is {ours[name]} in the source, and {theirs[name]} in the checkpoint"


def _shapes_in_blocks(anatomy: Anatomy) -> dict[str, list[int]]:
    layers = [layer for layer in anatomy.layers if layer.block is not None and not layer.in_draft]
    return {common_name(layer.name): [layer.rows, layer.columns] for layer in layers}
