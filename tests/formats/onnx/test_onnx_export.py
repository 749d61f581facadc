"""ONNX exports, run by ONNX Runtime."""

from pathlib import Path

import numpy
import pytest
from plans import exporter_of

SAMPLE = [0, *range(200, 240)]
ONNX = ("recipe.export.format=onnx", "recipe.kv_cache=null")


@pytest.mark.parametrize(
    ("model_type", "scheme"), [("llama", "int8"), pytest.param("qwen3", "fp8", marks=pytest.mark.long)]
)
def test_onnx_runtime_runs_the_graph_on_any_shape(model_type, scheme, quantized, model):
    import onnxruntime

    words = [f"recipe.scheme={scheme}", "recipe.kv_cache=null", "recipe.exclude_layers=[*0.self_attn]"]
    result = quantized(model_type, *ONNX, *words)
    assert result.fidelity.kl == pytest.approx(quantized(model_type, *words).fidelity.kl, rel=0.4)
    assert "ONNX runs in its own engine" in Path(result.run_folder, "report.html").read_text()
    assert (result.engine, result.serve_command) == ("onnxruntime", None)
    assert exporter_of(result).plan.export_bytes == pytest.approx(result.size.export_bytes, rel=0.15)
    session = onnxruntime.InferenceSession(result.model_path)
    whole, start = (session.run(None, {"input_ids": numpy.array(ids)})[0] for ids in ([SAMPLE] * 3, [SAMPLE[:5]]))
    assert numpy.abs(whole[2, :5] - start[0]).mean() < 0.05 * numpy.abs(start).mean()
