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
        self.global_config = dict(config.get("global_quant_config") or {})
        """The Quark config of the layers that have no other."""
        self.overrides: dict[str, Any] = config.get("layer_quant_config") or {}
        """The Quark configs of the layers that have their own, by name or by pattern."""
        self._schemes: dict[str | None, Scheme | None] = {}

    @property
    def packing(self) -> str:
        """The order of the 4-bit integers in a word."""
        return str((self.config.get("export") or {}).get("pack_method", "reorder"))

    def layer_config(self, layer: str) -> dict[str, Any]:
        """Returns the named layer's own Quark config, or else the first matching pattern's, or else the global one."""
        entry = self._entry_for(layer)
        return self.global_config if entry is None else dict(self.overrides[entry])

    def layer_scheme(self, layer: str) -> Scheme | None:
        entry = self._entry_for(layer)
        if entry not in self._schemes:
            self._schemes[entry] = scheme_of(self.layer_config(layer))
        return self._schemes[entry]

    def _entry_for(self, layer: str) -> str | None:
        if layer in self.overrides:
            return layer
        return next((pattern for pattern in self._layer_patterns if fnmatchcase(layer, pattern)), None)

    @cached_property
    def _layer_patterns(self) -> list[str]:
        return [key for key in self.overrides if "*" in key]


def read(headers: Headers, declared: dict[str, Any]) -> None:
    """Adds each quantized weight to the headers."""
    try:
        configs = LayerConfigs(declared)
        for name, tensor in headers.tensors.items():
            if storage.INPUT_ROTATION in name.rpartition(".")[2]:
                raise unreadable(headers.checkpoint, "Quark's rotation of the layers' inputs")
            if len(tensor.shape) == 2 and tensor.dtype not in FLOATS and name.endswith(".weight"):
                _read_layer(headers, configs, name.removesuffix(".weight"))
    except (AttributeError, KeyError, StopIteration, TypeError, ValueError) as error:
        message = "It is not laid out as Quark writes it."
        raise RequestError(Problem(f"{CONFIG}: quantization_config", message, DAMAGED)) from error


def _read_layer(headers: Headers, configs: LayerConfigs, layer: str) -> None:
    scheme, packing, prefix = configs.layer_scheme(layer), configs.packing, f"{layer}."
    if scheme is None or packing not in ("reorder", "order"):
        raise unreadable(headers.checkpoint, f"a scheme of Quark's for {layer}.weight")
    for suffix in ("weight", *storage.WEIGHT_SCALES, "weight_zero_point", "weight_scale_2", "weight_zero_point_2"):
        headers.take(prefix + suffix)
    shape = storage.shape_of(scheme, headers.tensors[f"{layer}.weight"])
    weight = storage.encoding(scheme, shape, headers.tensors, packing, prefix)
    for suffix, expected in storage.stored_tensors(scheme, *shape, "F32", weight.scale.removeprefix(prefix)).items():
        if suffix.startswith("input"):
            continue
        found = headers.tensors.get(prefix + suffix)
        if found and not storage.agree(found, expected):
            headers.misshapen(prefix + suffix, [expected.dtype], expected.shape)
        elif not storage.is_optional(scheme, suffix):
            headers.take_scale(prefix + suffix)

    # Our exports hold integers in Quark's usual order, and no zero point for the inputs.
    is_in_order = packing == "reorder" or "int4" not in scheme.weights
    has_our_inputs = _has_symmetric_inputs(configs.layer_config(layer)) and scheme.static == bool(weight.input_scale)
    name = name_of(scheme)
    kept_as = name if is_in_order and has_our_inputs else None
    headers.add(weight.codes, replace(weight, scheme=kept_as, title=f"Quark's {name or scheme.weights}"))


def scheme_of(layer_config: dict[str, Any]) -> Scheme | None:
    """Returns how a layer with this Quark config is stored, or None for a format that we do not know."""
    weight_stages = stages(layer_config.get("weight"))
    activation_stages = stages(layer_config.get("input_tensors"))
    if not weight_stages:
        return None

    # The last stage may quantize the scales of the stage before it, instead of the weights.
    main = next(stage for stage in reversed(weight_stages) if not stage.get("is_scale_quant"))
    if main is weight_stages[-1]:
        scale: Any = main.get("scale_format")
    else:
        scale = weight_stages[-1]["dtype"].removeprefix("fp8_")
    if scale not in ("e8m0", "e5m3", "e4m3"):
        scale = "float"

    per = main["qscheme"].removeprefix("per_")
    group_size = main["group_size"] if per == "group" else None
    if per == "block":
        is_e8m0 = main.get("scale_type") == "float8_e8m0fnu"
        layout = _FP8_BLOCKS.get((*(main.get("block_size") or ()), is_e8m0))
        if layout is None or main["dtype"] != "fp8_e4m3":
            return None
        per, group_size, scale = layout
    try:
        return Scheme(
            weights=main["dtype"],
            per=per,
            group_size=group_size,
            scale=scale,
            two_stage=len(weight_stages) > 1,
            activations=activation_stages[0]["dtype"] if activation_stages else None,
            static=any(not stage["is_dynamic"] for stage in activation_stages),
        )
    except ValidationError:
        return None


def _has_symmetric_inputs(layer_config: dict[str, Any]) -> bool:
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
    return _has_symmetric_inputs(layer_config) and outputs <= {("fp8_e4m3", "per_tensor")}


def stages(spec: Any) -> list[dict[str, Any]]:
    """Quark writes a list for several stages of quantization, a mapping for one, and null for none."""
    if isinstance(spec, list):
        return spec
    return [spec] if spec else []
