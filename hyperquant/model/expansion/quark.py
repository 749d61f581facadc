"""quant_method "quark": the scheme that Quark's config gives to each layer, and the weights that are stored in it."""

from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from hyperquant.config.catalog import Scheme, name_of
from hyperquant.core.errors import Problem, RequestError
from hyperquant.model import storage
from hyperquant.model.checkpoint import FLOATS
from hyperquant.model.expansion.headers import DAMAGED, Headers, unreadable
from hyperquant.model.files import CONFIG

# The blocks that we know, by their rows, their columns and whether their scales are E8M0.
_FP8_BLOCKS = {(128, 128, False): ("block", 128, "float"), (1, 32, True): ("group", 32, "e8m0")}


class LayerConfigs:
    """Looks layers up in a Quark checkpoint's `quantization_config`, as the engines do."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config
        self._schemes: dict[str | None, Scheme | None] = {}

    @property
    def packing(self) -> str:
        """The order of the 4-bit integers in a word."""
        return str((self.config.get("export") or {}).get("pack_method", "reorder"))

    @property
    def global_config(self) -> dict[str, Any]:
        """The Quark config of the layers that have no other."""
        return dict(self.config.get("global_quant_config") or {})

    def layer_config(self, layer: str) -> dict[str, Any]:
        """Returns the named layer's own Quark config, or else the first matching pattern's, or else the global one."""
        entry = self._entry_for(layer)
        if entry is None:
            return self.global_config
        return dict(self.overrides[entry])

    def layer_scheme(self, layer: str) -> Scheme | None:
        entry = self._entry_for(layer)
        if entry not in self._schemes:
            self._schemes[entry] = scheme_of(self.layer_config(layer))
        return self._schemes[entry]

    def _entry_for(self, layer: str) -> str | None:
        if layer in self.overrides:
            return layer
        return next((pattern for pattern in self._layer_patterns if fnmatchcase(layer, pattern)), None)

    @property
    def overrides(self) -> dict[str, Any]:
        """The Quark configs of the layers that have their own, by name or by pattern."""
        return self.config.get("layer_quant_config") or {}

    @cached_property
    def _layer_patterns(self) -> list[str]:
        return [key for key in self.overrides if "*" in key]


def read(headers: Headers, declared: dict[str, Any]) -> None:
    """Adds each quantized weight to the headers."""
    configs = LayerConfigs(declared)
    for name, tensor in headers.tensors.items():
        if storage.INPUT_ROTATION in name.rpartition(".")[2]:
            raise unreadable(headers.checkpoint, "Quark's rotation of the layers' inputs")
        if len(tensor.shape) != 2 or tensor.dtype in FLOATS or not name.endswith(".weight"):
            continue
        try:
            scheme, packing = configs.layer_scheme(name.removesuffix(".weight")), configs.packing
            is_symmetric = has_symmetric_inputs(configs.layer_config(name.removesuffix(".weight")))
        except (AttributeError, KeyError, StopIteration, TypeError, ValueError) as error:
            message = "It is not laid out as Quark writes it."
            raise RequestError(Problem(f"{CONFIG}: quantization_config", message, DAMAGED)) from error
        if scheme is None or packing not in ("reorder", "order"):
            raise unreadable(headers.checkpoint, f"a scheme of Quark's for {name}")
        _read_layer(headers, name.removesuffix("weight"), scheme, packing, is_symmetric)


def _read_layer(headers: Headers, prefix: str, scheme: Scheme, packing: str, is_symmetric: bool) -> None:
    suffixes = ("weight", *storage.WEIGHT_SCALES, "weight_zero_point", "weight_scale_2", "weight_zero_point_2")
    present = [suffix for suffix in (*suffixes, "input_scale", "input_scale_2") if headers.take(prefix + suffix)]
    shape = storage.shape_of(scheme, headers.tensors[f"{prefix}weight"])
    weight = storage.encoding(scheme, shape, present, packing)
    input_scale = None
    for suffix, expected in storage.stored_tensors(scheme, *shape, "F32", weight.scale).items():
        if suffix.startswith("input_scale") and suffix in present:
            input_scale = prefix + suffix
        elif suffix in present and not storage.agree(headers.tensors[prefix + suffix], expected):
            headers.misshapen(prefix + suffix, [expected.dtype], expected.shape)
        elif suffix.startswith("weight") and not storage.is_optional(scheme, suffix):
            headers.take_scale(prefix + suffix)

    # Our exports hold integers in Quark's usual order, and no zero point for the inputs.
    is_in_order = packing == "reorder" or "int4" not in scheme.weights
    can_be_kept = is_in_order and is_symmetric and scheme.static == bool(input_scale)
    name = name_of(scheme)
    named = replace(
        weight,
        codes=prefix + weight.codes,
        scale=prefix + weight.scale,
        zero_point=weight.zero_point and prefix + weight.zero_point,
        second_scale=weight.second_scale and prefix + weight.second_scale,
        input_scale=input_scale,
        scheme=name if can_be_kept else None,
        title=f"Quark's {name or scheme.weights}",
    )
    headers.add(named.codes, named)


def scheme_of(layer_config: dict[str, Any]) -> Scheme | None:
    """Returns how a layer with this Quark config is stored, or None for a format that we do not know."""
    weight_stages = stages(layer_config.get("weight"))
    activation_stages = stages(layer_config.get("input_tensors"))
    if not weight_stages:
        return None

    # The last stage may quantize the scales of the stage before it, instead of the weights.
    main = next(stage for stage in reversed(weight_stages) if not stage.get("is_scale_quant"))
    scale: Any
    if main is weight_stages[-1]:
        scale = main.get("scale_format")
    else:
        scale = weight_stages[-1]["dtype"].removeprefix("fp8_")
    if scale not in ("e8m0", "e5m3", "e4m3"):
        scale = "float"

    group_size = None
    if main["qscheme"] == "per_group":
        group_size = main["group_size"]
    per = main["qscheme"].removeprefix("per_")
    if per == "block":
        is_e8m0 = main.get("scale_type") == "float8_e8m0fnu"
        layout = _FP8_BLOCKS.get((*(main.get("block_size") or ()), is_e8m0))
        if layout is None or main["dtype"] != "fp8_e4m3":
            return None
        per, group_size, scale = layout
    activations = None
    if activation_stages:
        activations = activation_stages[0]["dtype"]
    try:
        return Scheme(
            weights=main["dtype"],
            per=per,
            group_size=group_size,
            scale=scale,
            two_stage=len(weight_stages) > 1,
            activations=activations,
            static=any(not stage["is_dynamic"] for stage in activation_stages),
        )
    except ValidationError:
        return None


def has_symmetric_inputs(layer_config: dict[str, Any]) -> bool:
    """Returns whether a layer with this Quark config rounds its inputs with no zero point, or not at all."""
    return all(stage.get("symmetric") is not False for stage in stages(layer_config.get("input_tensors")))


def rounds_as_its_scheme(layer_config: dict[str, Any]) -> bool:
    """Returns whether a layer's activations are rounded as `scheme_of` implies, which reads only a part of them."""
    weights = stages(layer_config.get("weight"))
    for stage in stages(layer_config.get("input_tensors"))[:1]:
        usual = weights[0]["qscheme"].replace("per_block", "per_group") if stage["is_dynamic"] else "per_tensor"
        if weights[0]["dtype"].startswith("int") and stage["dtype"] == "fp8_e4m3" and stage["is_dynamic"]:
            usual = "per_channel"
        if stage["qscheme"] != usual and len(weights) == 1:
            return False
    outputs = {(stage["dtype"], stage["qscheme"]) for stage in stages(layer_config.get("output_tensors"))}
    return has_symmetric_inputs(layer_config) and outputs <= {("fp8_e4m3", "per_tensor")}


def stages(spec: Any) -> list[dict[str, Any]]:
    """Quark writes a list for several stages of quantization, a mapping for one, and null for none."""
    if isinstance(spec, list):
        return spec
    if spec:
        return [spec]
    return []
