"""An ONNX graph with QuantizeLinear and DequantizeLinear nodes, run by ONNX Runtime."""

from collections.abc import Iterator

from hyperquant.core.errors import Problem
from hyperquant.core.units import in_bytes
from hyperquant.formats.base import Format
from hyperquant.planning.fit import kv_cache_of
from hyperquant.planning.plan import Plan
from hyperquant.planning.selection import weights_in

_LARGEST_PROTOBUF = 2**31 - 2**26


class Onnx(Format):
    def export_bytes(self, plan: Plan) -> int:
        """What is not quantized is FP32."""
        quantized = weights_in(plan.selection.schemes)
        return quantized + 4 * (_weights_in_graph(plan) - quantized)

    def problems(self, plan: Plan) -> Iterator[Problem]:
        yield from super().problems(plan)
        in_fp32 = 4 * _weights_in_graph(plan)
        if in_fp32 > _LARGEST_PROTOBUF:
            message = f"Quark writes an ONNX graph as one file of under 2 GiB in FP32, and this is {in_bytes(in_fp32)}."
            yield Problem("recipe.export.format", message, "Use safetensors or gguf.")
        cache = kv_cache_of(plan.source, plan.anatomy, 1, in_fp8=False)
        has_experts = any(layer.role == "experts" for layer in plan.anatomy.layers)
        if cache.state_bytes or any(cache.windows) or has_experts:
            message = "An ONNX graph is traced, which experts, sliding windows and Mamba layers do not survive."
            yield Problem("recipe.export.format", message, "Use safetensors or gguf.")


def _weights_in_graph(plan: Plan) -> int:
    """A tied head is a second copy."""
    head = plan.anatomy.head
    if head and plan.anatomy.head_is_embedding:
        return plan.source.parameters + head.elements
    return plan.source.parameters


FORMAT = Onnx()
