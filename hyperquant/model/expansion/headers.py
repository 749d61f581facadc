"""What the readers share: pairing a source's codes with their scales, and naming what does not pair."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from hyperquant.core.errors import Problem, RequestError, some
from hyperquant.model import names
from hyperquant.model.checkpoint import FLOATS, Checkpoint, EncodedWeight, Tensor
from hyperquant.model.files import CONFIG
from hyperquant.model.storage import shapes_agree

Block = tuple[int, int]
"""The rows and columns that share a scale."""

Layout = Block | Literal["tensor", "channel"]
"""What shares a scale: a block of one size in every matrix, the whole matrix, or each row."""

MX_BLOCK = (1, 32)

EXPONENTS = ("F8_E8M0", "U8")
"""The types in which a scale that is a power of two is stored."""

DAMAGED = f"Download or copy the model again, and check that {CONFIG} belongs to these weights."
_MOST_PROBLEMS = 8
# These served the source's own rounding of activations. An export gets its own, if its scheme has any.
_OF_ACTIVATIONS = re.compile(
    r"[._]activation_scale$|\.(input|output|kv|prob_output)_(global_)?(scale|zero_point)(_2)?$"
    r"|(attn|attention|mixer|_proj|_mqa)\.([qkv]|prob)_(scale|zero_point)$"
)
_OF_WEIGHTS = re.compile(r"(_scale_inv|_proj_scales?|[._]weight_((global_)?scale|zero_point|g_idx|shape)(_2)?)$")


class NoReader(RequestError):
    """A checkpoint is stored in a way that has no reader."""


def unreadable(checkpoint: Checkpoint, method: str) -> NoReader:
    """The error for a source that is stored in such a way. `method` names that way."""
    message = f"{checkpoint.name} is already quantized with {method}, which hyperquant cannot read."
    fix = "Start from the model that it was made from, or from a release in FP8, FP4 or INT4."
    return NoReader(Problem("model", message, fix))


def block_in(layout: Layout, shape: Sequence[int]) -> Block:
    """The rows and columns that share a scale in a matrix of this shape."""
    if isinstance(layout, tuple):
        return layout
    return 1 if layout == "channel" else shape[-2], shape[-1]


def is_packed(name: str, tensor: Tensor) -> bool:
    """Whether a tensor holds a layer's weights, or their scales, in a type that is no ordinary float."""
    if tensor.dtype.startswith("F8"):
        return True
    return len(tensor.shape) >= 2 and tensor.dtype not in FLOATS and bool(names.pattern("weights").search(name))


class Headers:
    """A quantized source's stored tensors. A reader takes those that it knows, and adds the weights that they hold."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.tensors = checkpoint.tensors
        self.weights: dict[str, EncodedWeight] = {}
        self._taken: set[str] = set()
        self._faults: dict[str, list[str]] = defaultdict(list)
        """For each message, the tensors of which it is true."""

    def take(self, *candidates: str) -> str | None:
        """The first of these names that the source has, if any. That tensor will be no part of the expansion."""
        for name in candidates:
            if name in self.tensors:
                self._taken.add(name)
                return name
        return None

    def take_scale(self, *candidates: str) -> str | None:
        """Like `take`, but it is a fault if the source has none of them."""
        name = self.take(*candidates)
        if name is None:
            self.fault(candidates[0], "This scale is missing, so its weight cannot be read.")
        return name

    def take_expected(self, name: str, dtypes: Sequence[str], shape: tuple[int, ...]) -> str:
        """Takes a tensor and returns its name. It is a fault if it is missing, or of another type or shape."""
        if not self.take(name):
            self.fault(name, f"{CONFIG} calls for this tensor, but it is missing.")
        elif self.tensors[name].dtype not in dtypes or self.tensors[name].shape != shape:
            self.misshapen(name, dtypes, shape)
        return name

    def block_under(
        self, scale: str, shape: Sequence[int], layouts: Sequence[Layout], dtypes: Sequence[str] = FLOATS
    ) -> Block | None:
        """The block of the first layout in which a weight of this shape has such a scale. If none, that is a fault."""
        found = self.tensors[scale]
        grids = []
        for layout in layouts:
            rows, columns = block_in(layout, shape)
            grids.append((*shape[:-2], math.ceil(shape[-2] / rows), math.ceil(shape[-1] / columns)))
            if found.dtype in dtypes and shapes_agree(found.shape, grids[-1]):
                return rows, columns
        self.misshapen(scale, dtypes, grids[0])
        return None

    def misshapen(self, name: str, dtypes: Sequence[str], shape: Sequence[int]) -> None:
        """Notes the fault that a tensor is not of one of these types, or not of this shape."""
        found = self.tensors[name]
        wanted = f"{found.dtype if found.dtype in dtypes else dtypes[0]} {list(shape)}"
        self.fault(name, f"It is {found.dtype} {list(found.shape)}, but its weight and {CONFIG} call for {wanted}.")

    def fault(self, name: str, message: str) -> None:
        """Notes what is wrong with a tensor."""
        self._faults[message].append(name)

    def add(self, name: str, weight: EncodedWeight) -> None:
        """Makes a weight part of the expansion."""
        if name != weight.codes and name in self.tensors:
            self.fault(name, "It is stored twice, both as it is and quantized.")
        self.weights[name] = weight

    def add_fp8(self, name: str, scales: Sequence[str], layouts: Sequence[Layout]) -> None:
        """Adds an E4M3 weight. Its scale has the first of these names that exists, and one of these layouts."""
        shape = self.tensors[name].shape
        self.take(name)
        scale = self.take_scale(*scales)
        if not scale:
            return
        block = self.block_under(scale, shape, layouts, (*FLOATS, *EXPONENTS))
        if not block:
            return

        layout = next(layout for layout in layouts if block_in(layout, shape) == block)
        module = name.removesuffix(".weight")
        input_scale = None
        scheme: str | None
        if layout == "tensor":
            input_scale = self.take(f"{module}.input_scale", f"{module}.activation_scale")
            title, scheme = "per-tensor FP8", "fp8" if input_scale else "ptpc_fp8"
        elif layout == "channel":
            title, scheme = "per-channel FP8", "ptpc_fp8"
        elif block == MX_BLOCK and self.tensors[scale].dtype in EXPONENTS:
            title, scheme = "MXFP8", "mxfp8"
        else:
            title = "group FP8" if block[0] == 1 else "block FP8"
            scheme = "fp8_block" if block == (128, 128) else None
        facts = EncodedWeight("fp8_e4m3", shape, name, scale, block, title=title, scheme=scheme)
        self.add(name, replace(facts, input_scale=input_scale))

    def add_mxfp4(self, codes: str, scales: Sequence[str], dtypes: Sequence[str], title: str, scheme: str) -> None:
        """Adds an FP4 weight in groups of 32. It is in that `scheme` only if its scales are powers of two."""
        *rows, pairs = self.tensors[codes].shape
        shape = (*rows, 2 * pairs)
        self.take(codes)
        scale = self.take_scale(*scales)
        if scale and self.block_under(scale, shape, [MX_BLOCK], dtypes):
            weight = EncodedWeight("fp4", shape, codes, scale, MX_BLOCK, title=title)
            is_mx = self.tensors[scale].dtype in EXPONENTS
            self.add(codes.removesuffix("_packed"), replace(weight, scheme=scheme if is_mx else None))

    def add_nvfp4(self, codes: str) -> None:
        """Adds an NVFP4 weight, under Model-Optimizer's names or those of compressed-tensors."""
        name = codes.removesuffix("_packed")
        rows, pairs = self.tensors[codes].shape
        shape = (rows, 2 * pairs)
        divides = name != codes
        self.take(codes)
        scale = self.take_scale(f"{name}_scale")
        second = self.take_scale(f"{name}_global_scale" if divides else f"{name}_scale_2")
        if not (scale and self.block_under(scale, shape, [(1, 16)], ["F8_E4M3"])):
            return
        if second and self.block_under(second, shape, ["tensor"]):
            input_scale = self.take(name.removesuffix("weight") + ("input_global_scale" if divides else "input_scale"))
            facts = EncodedWeight("fp4", shape, codes, scale, (1, 16), title="NVFP4", input_scale=input_scale)
            scheme = "nvfp4" if input_scale else None
            self.add(name, replace(facts, second_scale=second, second_scale_divides=divides, scheme=scheme))

    def plain_tensors(self) -> dict[str, Tensor]:
        """The tensors that are read as they are. Raises RequestError if any fault was noted, or is left among them."""
        plain = {}
        for name, tensor in self.tensors.items():
            if name in self._taken or _OF_ACTIVATIONS.search(name):
                continue
            if self._describes_a_weight(name):
                self.fault(name, "It belongs to a quantized weight, but that weight is missing or not quantized.")
            elif is_packed(name, tensor):
                self.fault(name, f"It is {tensor.dtype}, which is not how {CONFIG} says that the weights are stored.")
            else:
                plain[name] = tensor

        problems = [Problem(some(tensors), message, DAMAGED) for message, tensors in self._faults.items()]
        if problems:
            raise RequestError(*problems[:_MOST_PROBLEMS])
        return plain

    def _describes_a_weight(self, name: str) -> bool:
        if name.endswith(".scale"):
            # Some norms and routers have a parameter of this name, but no matrix beside it.
            weight = self.tensors.get(f"{name.removesuffix('.scale')}.weight")
            return weight is not None and len(weight.shape) == 2
        return bool(_OF_WEIGHTS.search(name))
