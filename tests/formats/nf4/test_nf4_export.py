"""NF4 exports, loaded by transformers."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import edit_tensors
from plans import exporter_of

SAMPLE = [0, *range(200, 240)]


@pytest.mark.parametrize(
    ("model_type", "excluded"), [("llama", "[]"), ("qwen2", "[*1.mlp]"), ("granitemoe", "[*experts*]")]
)
def test_transformers_loads_nf4_and_predicts_what_we_measured(model_type, excluded, quantized):
    result = quantized(model_type, f"recipe.exclude_layers={excluded}", recipe="nf4")
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(result.model_path, output_loading_info=True)
    assert not any(report.values())
    exporter = exporter_of(result)
    assert sum(type(part).__name__ == "Linear4bit" for part in loaded.modules()) == len(exporter.plan.selection.schemes)
    ours = next(exporter.logits(Path(result.model_path), [SAMPLE], lambda: None)).float()
    effect = (ours - next(exporter.source_logits([SAMPLE], lambda: None))).norm()
    assert (ours - loaded(torch.tensor([SAMPLE])).logits[0]).norm() < 0.3 * effect
    assert (result.engine, 0 < result.fidelity.kl < 0.1) == ("transformers", True)
    assert exporter.plan.export_bytes == pytest.approx(result.size.export_bytes, rel=0.03)


@pytest.mark.parametrize(
    "damage",
    [
        lambda tensors: tensors.pop("model.layers.0.mlp.up_proj.weight.absmax"),
        lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].add_(0x33),
        lambda tensors: tensors["model.norm.weight"].add_(1),
    ],
)
def test_a_damaged_nf4_export_is_caught(damage, quantized, tmp_path):
    result = quantized("llama", "recipe.exclude_layers=[]", recipe="nf4")
    edit_tensors(shutil.copytree(result.model_path, tmp_path / "copy"), damage)
    assert len(exporter_of(result).verify(tmp_path / "copy").faults) == 1


def test_blocks_that_run_on_into_the_next_row_are_decoded_with_their_own_scale(model, quantized):
    result = quantized(model("llama", intermediate_size=96), recipe="nf4")
    errors = exporter_of(result).verify(Path(result.model_path)).layer_errors
    assert errors["model.layers.0.mlp.down_proj"] == pytest.approx(0.092, abs=0.005)
