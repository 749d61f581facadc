"""Has Quark quantize a whole model and trace it into an ONNX graph, for a sequence of any length."""

from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from quark.torch import ModelQuantizer, export_onnx
from torch import nn

from hyperquant.plan.plan import Plan
from hyperquant.quantize import specs
from hyperquant.text.tokens import Sample

INPUT, OUTPUT = "input_ids", "logits"


class _Graph(nn.Module):
    """transformers' own masks cannot be traced, and Quark would trace the cache."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> Any:
        positions = torch.arange(input_ids.shape[1])
        mask = torch.where(positions[None] <= positions[:, None], 0.0, torch.finfo(torch.float32).min)
        return self.model(
            input_ids, attention_mask=mask[None, None], position_ids=positions[None], use_cache=False
        ).logits


@torch.no_grad()
def write_onnx(plan: Plan, model: Any, batches: list[list[Sample]], target: Path) -> None:
    graph = _Graph(model)
    schemes = {f"model.{layer.name}": scheme for layer, scheme in plan.selection.schemes.items()}
    config = specs.scheme_config(str(plan.recipe.scheme))
    config.layer_quant_config = {name: specs.layer_config(s) for name, s in schemes.items() if s != plan.recipe.scheme}
    config.exclude = [
        name for name, part in graph.named_modules() if isinstance(part, nn.Linear) and name not in schemes
    ]
    quantizer = ModelQuantizer(config)
    quantizer.freeze(quantizer.quantize_model(graph, [torch.tensor(batch) for batch in batches]))
    # Quark has no way to pass these on, and the graph would take only its example's shape.
    axes = {name: {0: "batch", 1: "tokens"} for name in (INPUT, OUTPUT)}
    with patch("torch.onnx.export", partial(torch.onnx.export, dynamic_axes=axes)):
        example = torch.tensor([batches[0][0][:8]] * 2)
        export_onnx(graph, target.parent, (example,), opset_version=19, input_names=[INPUT], output_names=[OUTPUT])
    target.with_name("quark_model.onnx").rename(target)
