"""Writes compressed-tensors exports without a job around them, and has transformers load them."""

import pytest
import torch
import transformers
from helpers import text_of
from plans import exporter_for, plan_of

from hyperquant.runtime.loading import model_class

FORMAT = "recipe.export.format=compressed-tensors"
NO_KV = "recipe.kv_cache=null"
TOKENS = [0, *range(200, 240)]
BATCHES = [[list(range(3, 120))]]


def write(source, folder, *words):
    """Returns the exporter that has written and verified this export. The words may ask for another format."""
    exporter = exporter_for(plan_of(source, "recipe=ptpc_fp8", "gpu=b200", "allow_emulated=true", FORMAT, *words))
    exporter.write(BATCHES, folder)
    faults = text_of(exporter.verify(folder).faults)
    assert not faults, faults
    return exporter


def our_logits(exporter, folder):
    return next(exporter.logits(folder, [TOKENS], lambda: None)).float()


@torch.no_grad()
def run_in_transformers(folder):
    """Returns the model as from_pretrained loads it, and its logits."""
    pytest.importorskip("compressed_tensors")
    config = transformers.AutoConfig.from_pretrained(folder)
    model, report = model_class(config).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"], report["missing_keys"]
    assert not report["mismatched_keys"]
    for key in report["unexpected_keys"]:
        # Experts' inputs are not rounded there, and no head for multi-token prediction is built.
        is_of_quantization = key.endswith(("_scale", "_packed", "_zero_point"))
        assert not is_of_quantization or (".experts." in key and key.endswith("input_scale")), key
    # compressed-tensors would compile its rounding to FP4.
    with torch.compiler.set_stance("force_eager"):
        return model, model(torch.tensor([TOKENS])).logits[0].float()


def assert_transformers_predicts_what_we_measured(exporter, folder, share=1.0):
    """The two round activations independently, so the yardstick is what quantization itself changes."""
    ours = our_logits(exporter, folder)
    effect = (next(exporter.source_logits([TOKENS], lambda: None)).float() - ours).abs().mean()
    model, theirs = run_in_transformers(folder)
    assert (theirs - ours).abs().mean() < share * effect
    return model
