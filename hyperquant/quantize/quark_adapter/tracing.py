"""Has Quark quantize a whole model and trace it into an ONNX graph, for a sequence of any length."""

from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from quark.torch import ModelQuantizer, export_onnx
from torch import nn

from hyperquant.core.process import replaced
from hyperquant.planning.plan import Plan
from hyperquant.quantize.quark_adapter import specs
from hyperquant.schemes.small_floats import LARGEST_FP8
from hyperquant.text.tokens import Sample

INPUT = "input_ids"
OUTPUT = "logits"


class _Graph(nn.Module):
    """transformers' own masks cannot be traced, and Quark would trace the cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> Any:
        positions = torch.arange(input_ids.shape[1])
        mask = torch.where(positions[None] <= positions[:, None], 0.0, torch.finfo(torch.float32).min)
        output = self.model(input_ids, attention_mask=mask[None, None], position_ids=positions[None], use_cache=False)
        return output.logits


@torch.no_grad()
def write_onnx(plan: Plan, model: Any, batches: list[list[Sample]], target: Path) -> None:
    """Quantizes the loaded `model` in place as the plan says, calibrated on `batches`, and saves it to `target`."""
    graph = _Graph(model)
    config = _quark_config(plan, graph)
    # Freezing would leave the weights in the graph as rounded FP32.
    ModelQuantizer(config).quantize_model(graph, [torch.tensor(batch) for batch in batches])
    # Quark has no way to pass these on, and the graph would take only its example's shape.
    axes = {name: {0: "batch", 1: "tokens"} for name in (INPUT, OUTPUT)}
    with replaced(torch.onnx, export=partial(torch.onnx.export, dynamic_axes=axes)):
        example = torch.tensor([batches[0][0][:8]] * 2)
        export_onnx(graph, target.parent, (example,), opset_version=19, input_names=[INPUT], output_names=[OUTPUT])
    traced = target.with_name("quark_model.onnx")
    onnx.save(_with_fp8_weights(onnx.load(traced)), target)
    traced.unlink()


def _quark_config(plan: Plan, graph: _Graph) -> Any:
    config = specs.scheme_config(str(plan.recipe.scheme))
    schemes = {f"model.{layer.name}": scheme for layer, scheme in plan.selection.schemes.items()}
    overrides = {name: scheme for name, scheme in schemes.items() if scheme != plan.recipe.scheme}
    config.layer_quant_config = {name: specs.layer_config(scheme) for name, scheme in overrides.items()}
    linears = [name for name, module in graph.named_modules() if isinstance(module, nn.Linear)]
    config.exclude = [name for name in linears if name not in schemes]
    return config


def _with_fp8_weights(model: Any) -> Any:
    """Quark stores only integer weights in their own type. FP8 ones would stay FP32, and be rounded at each load."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    # The loop removes nodes, so it goes over a copy of the list.
    for node in list(graph.node):
        if node.op_type != "QuantizeLinear" or node.input[0] not in constants:
            continue
        weight = torch.tensor(onnx.numpy_helper.to_array(constants[node.input[0]]))
        scale = torch.tensor(onnx.numpy_helper.to_array(constants[node.input[1]]))
        clamped = (weight / scale).clamp(-LARGEST_FP8, LARGEST_FP8)
        codes = clamped.to(torch.float8_e4m3fn).view(torch.uint8).numpy().tobytes()
        stored = onnx.helper.make_tensor(node.output[0], onnx.TensorProto.FLOAT8E4M3FN, weight.shape, codes, raw=True)
        constants[node.input[0]].CopyFrom(stored)
        graph.node.remove(node)
    return model
