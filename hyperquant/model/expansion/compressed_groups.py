"""One of compressed-tensors' `config_groups`: how a scheme is written there, and which scheme a group stands for."""

from typing import Any, Literal

from pydantic import BaseModel

from hyperquant.config.catalog import Scheme

_TYPES = {"fp8_e4m3": ("float", 8), "int8": ("int", 8), "int4": ("int", 4), "fp4": ("float", 4)}
_SCALE_DTYPES = {"e8m0": "torch.uint8", "e4m3": "torch.float8_e4m3fn"}
_SCALES_OF_SMALL_GROUPS = {("tensor_group", 16): "e4m3", ("group", 32): "e8m0"}
_UNPACKED = {"float-quantized", "int-quantized", "naive-quantized"}


class Arguments(BaseModel):
    """How weights, activations or a KV cache are quantized. The defaults are those of compressed-tensors."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: list[int] | str | None = None
    dynamic: bool | Literal["local"] = False
    actorder: bool | str | None = None
    observer: str | None = None

    def __str__(self) -> str:
        """As in "asymmetric int8 per token, dynamic"."""
        words = f"{'' if self.symmetric else 'asymmetric '}{self.type}{self.num_bits} per {self.per}"
        size = self.group_size if self.per.endswith("group") else self.block_structure
        return words + (f" of {size}" if size else "") + (", dynamic" if self.dynamic else "")

    @property
    def kind(self) -> str | None:
        """Our name for its type of number, or None for one that we lack."""
        return next((name for name, known in _TYPES.items() if known == (self.type.lower(), self.num_bits)), None)

    @property
    def per(self) -> str:
        """Its strategy, which old configs leave to the size of the groups."""
        if self.strategy:
            return self.strategy.lower()
        if self.group_size is None:
            return "tensor"
        return "group" if self.group_size > 0 else "channel"

    @property
    def rounding(self) -> tuple[object, ...]:
        """All that decides how activations are rounded."""
        group_size = self.group_size if self.per.endswith("group") else None
        return self.kind, self.symmetric, self.per, group_size, self.dynamic

    @property
    def is_reordered(self) -> bool:
        """Whether the columns of a group are scattered, as a tensor `weight_g_idx` then says."""
        return str(self.actorder).lower() in ("true", "group", "dynamic")


class Group(BaseModel):
    """Layers, by name, by regular expression or by class, and how they are quantized."""

    targets: list[str]
    weights: Arguments | None = None
    input_activations: Arguments | None = None
    format: str | None = None


def group_for(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    """Returns the entry that gives this scheme to the targets."""
    weights = _arguments(scheme.weights.removeprefix("u"), scheme.per, dynamic=False)
    if scheme.weights == "uint4":
        weights |= {"symmetric": False, "zp_dtype": "torch.int8"}
    if scheme.per == "block":
        weights["block_structure"] = [scheme.group_size, scheme.group_size]
    elif scheme.per == "group":
        weights |= _in_groups(scheme)
    return {
        "targets": targets,
        "format": stored_format(scheme),
        "weights": weights,
        "input_activations": _input_arguments(scheme),
    }


def cache_arguments() -> dict[str, Any]:
    """Returns the `kv_cache_scheme` of an FP8 cache with static scales."""
    return _arguments("fp8_e4m3", "tensor", dynamic=False)


def is_in_words(scheme: Scheme) -> bool:
    """Returns whether its integers are packed into words of 32 bits, as the kernels for weights alone need them."""
    return scheme.weights.endswith("int4") or (scheme.weights == "int8" and scheme.activations is None)


def stored_format(scheme: Scheme) -> str:
    """Returns the name of the way in which this scheme's codes are packed."""
    if is_in_words(scheme):
        return "pack-quantized"
    if scheme.weights == "int8":
        return "int-quantized"
    if scheme.scale == "e4m3":
        return "nvfp4-pack-quantized"
    if scheme.weights == "fp4":
        return "mxfp4-pack-quantized"
    if scheme.scale == "e8m0":
        return "mxfp8-quantized"
    return "float-quantized"


def scheme_of(group: Group, usual_format: str) -> Scheme | None:
    """Returns how a group's layers are stored, or None for a way that we cannot decode."""
    scheme = rounding_of(group)
    declared = group.format or usual_format
    expected = scheme and stored_format(scheme)
    return scheme if declared == expected or {declared, expected} <= _UNPACKED else None


def rounding_of(group: Group) -> Scheme | None:
    """Returns how a group's layers are rounded, or None for weights in a way that we lack.

    Activations that are not rounded as we would declare them are "other", which no named scheme has.
    """
    weights = group.weights
    fields = _weight_fields(weights) if weights and not weights.is_reordered else None
    if fields is None:
        return None
    if inputs := group.input_activations:
        fields |= {"activations": inputs.kind, "static": inputs.dynamic is not True}
        ours = _input_arguments(Scheme(**fields))
        if ours is None or Arguments(**ours).rounding != inputs.rounding:
            fields["activations"] = "other"
    return Scheme(**fields)


def _weight_fields(weights: Arguments) -> dict[str, Any] | None:
    kind = weights.kind
    if kind == "int4" and not weights.symmetric:
        kind = "uint4"
    elif kind is None or not weights.symmetric:
        return None

    if weights.per in ("tensor", "channel") and kind != "fp4":
        return {"weights": kind, "per": weights.per}
    if weights.per == "block" and kind == "fp8_e4m3" and weights.block_structure in ([128, 128], "128x128"):
        return {"weights": kind, "per": "block", "group_size": 128}
    size = weights.group_size or 0
    in_groups = {"weights": kind, "per": "group", "group_size": size}
    if "int" in kind and weights.per == "group" and size > 0:
        return in_groups
    scale = _SCALES_OF_SMALL_GROUPS.get((weights.per, size))
    if (kind, scale) in (("fp4", "e4m3"), ("fp4", "e8m0"), ("fp8_e4m3", "e8m0")):
        return in_groups | {"scale": scale, "two_stage": scale == "e4m3"}
    return None


def _input_arguments(scheme: Scheme) -> dict[str, Any] | None:
    if scheme.activations is None:
        return None
    if scheme.two_stage:
        # Each group's scale is found as the model runs, under one static scale for the whole input.
        return _arguments(scheme.activations, "group", dynamic="local") | _in_groups(scheme)
    if scheme.static:
        return _arguments(scheme.activations, "tensor", dynamic=False)
    if scheme.group_size and not scheme.has_integer_groups:
        return _arguments(scheme.activations, "group", dynamic=True) | _in_groups(scheme)
    return _arguments(scheme.activations, "token", dynamic=True)


def _arguments(kind: str, strategy: str, dynamic: bool | str) -> dict[str, Any]:
    number_type, bits = _TYPES[kind]
    return {"num_bits": bits, "type": number_type, "symmetric": True, "strategy": strategy, "dynamic": dynamic}


def _in_groups(scheme: Scheme) -> dict[str, Any]:
    arguments: dict[str, Any] = {"group_size": scheme.group_size}
    if scheme.two_stage:
        arguments["strategy"] = "tensor_group"
    if scheme.scale in _SCALE_DTYPES:
        arguments["scale_dtype"] = arguments["zp_dtype"] = _SCALE_DTYPES[scheme.scale]
    return arguments
