"""An export is run with the input scales that an engine would use."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import edit_tensors, tensors_in
from plans import export_logits, exporter_of

pytestmark = pytest.mark.slow
SAMPLE = list(range(2, 40))


@pytest.mark.parametrize(
    ("family", "layer", "group"),
    [
        ("mixtral", "block_sparse_moe.experts.1.w2", ".w2."),
        ("mixtral", "block_sparse_moe.experts.1.w3", (".w1.", ".w3.")),
        ("llama", "self_attn.k_proj", (".q_proj.", ".k_proj.", ".v_proj.")),
        ("llama", "mlp.up_proj", (".gate_proj.", ".up_proj.")),
    ],
)
def test_layers_that_an_engine_fuses_take_the_largest_input_scale(family, layer, group, quantized):
    result = quantized(family)
    name = f"model.layers.0.{layer}.input_scale"
    large = tensors_in(result.model_path)[name] * 37
    parts = [group] if isinstance(group, str) else group

    def logits_with(is_enlarged):
        def enlarge(tensors):
            for other in filter(is_enlarged, list(tensors)):
                tensors[other] = large.clone()

        shutil.copytree(result.model_path, "edited", dirs_exist_ok=True)
        edit_tensors("edited", enlarge)
        return next(exporter_of(result).logits(Path("edited"), [SAMPLE], lambda: None))

    def is_input_scale(other):
        return other.startswith("model.layers.0.") and other.endswith(".input_scale")

    of_one = logits_with(name.__eq__)
    assert torch.equal(of_one, logits_with(lambda other: is_input_scale(other) and any(p in other for p in parts)))
    assert not torch.equal(of_one, logits_with(is_input_scale))
    assert not torch.equal(of_one, export_logits(result, SAMPLE))


@pytest.mark.parametrize(("family", "recipe"), [("mixtral", "fp8"), ("granitemoehybrid", "mxfp4")])
def test_the_model_for_tasks_groups_its_experts_and_still_rounds_their_inputs(family, recipe, quantized, model):
    result = quantized(model(family, dtype=torch.float32), recipe=recipe)
    whole = exporter_of(result).whole_model(Path(result.model_path))
    assert not [name for name, _ in whole.named_modules() if ".experts.0" in name]
    with torch.no_grad():
        grouped = whole(torch.tensor([SAMPLE])).logits[0]
    torch.testing.assert_close(grouped, export_logits(result, SAMPLE), rtol=1e-4, atol=1e-4)
