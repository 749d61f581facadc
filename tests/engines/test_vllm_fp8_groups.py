"""Exports in fp8_block and mxfp8, judged by vLLM and compressed-tensors."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from helpers import ROOT, dequantized, tensors_in
from plans import export_logits, exporter_for, exporter_of, source_logits

from hyperquant.config import catalog
from hyperquant.config.compose import request_from
from hyperquant.jobs.planner import judge
from hyperquant.schemes.fp8_groups import round_activations

pytestmark = [pytest.mark.engines, pytest.mark.guard]
TOKENS = [0, *range(200, 260)]
WHOLE_BLOCKS = {"num_key_value_heads": 4}
JOBS = {
    "dense blocks": ("mistral", WHOLE_BLOCKS, "fp8_block", []),
    "experts in blocks": ("mixtral", WHOLE_BLOCKS, "fp8_block", []),
    "short blocks": (
        "llama",
        {"hidden_size": 192, "head_dim": 32},
        "ptpc_fp8",
        ["recipe.layers={*down_proj:fp8_block}"],
    ),
    "dense mxfp8": ("qwen2", {}, "mxfp8", []),
    "both, with a cache": ("qwen2", {}, "mxfp8", ["recipe.layers={*mlp:fp8_block}", "recipe.kv_cache=fp8"]),
    "experts in mxfp8": ("mixtral", {}, "mxfp8", []),
}
ACTIVATIONS = (torch.randn(9, 256, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 3, 256)).bfloat16()


@pytest.fixture(scope="module")
def results(quantized, model):
    found = {}
    for title, (model_type, changes, recipe, words) in JOBS.items():
        found[title] = quantized(model(model_type, **changes), *words, recipe=recipe)
    return found


@pytest.fixture(scope="module")
def theirs(results, tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    torch.save(ACTIVATIONS, folder / "tokens.pt")
    script = [ROOT / ".venv-vllm/bin/python", Path(__file__).with_name("fp8_groups_in_vllm.py")]
    exports = [result.model_path for result in results.values()]
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}
    subprocess.run([*script, folder / "tokens.pt", folder / "answer.pt", *exports], env=os.environ | quiet, check=True)
    return torch.load(folder / "answer.pt")


@pytest.mark.parametrize("job", JOBS)
def test_vllm_picks_our_scheme_and_decodes_our_weights(job, results, theirs):
    result = results[job]
    planned = exporter_of(result).plan.selection.schemes
    tensors = tensors_in(result.model_path)
    layers = theirs["exports"][str(result.model_path)]
    assert layers.keys() == {layer.name for layer in planned}
    for layer, scheme in planned.items():
        if scheme == "ptpc_fp8":
            assert layers[layer.name]["scheme"] is None
            continue
        assert layers[layer.name]["scheme"] == scheme
        stored = {"weight": tensors[layer.weight_name], "weight_scale": tensors[f"{layer.name}.weight_scale"]}
        assert torch.equal(layers[layer.name]["weights"], dequantized(catalog.schemes()[scheme], stored).bfloat16())


@pytest.mark.parametrize("scheme", ["fp8_block", "mxfp8"])
def test_activations_are_rounded_as_vllm_rounds_them(scheme, theirs):
    assert torch.equal(round_activations(catalog.schemes()[scheme], ACTIVATIONS), theirs["activations"][scheme])


def byte_sum(tensors, suffix):
    return sum(
        int(value.reshape(-1).view(torch.uint8).sum()) for name, value in tensors.items() if name.endswith(suffix)
    )


# This vLLM has no loader for experts in MXFP8.
@pytest.mark.parametrize("job", ["dense blocks", "experts in blocks", "dense mxfp8", "both, with a cache"])
def test_vllms_parameters_take_every_code_and_scale(job, results, vllm):
    export = results[job].model_path
    answer = vllm("load", export)
    assert "error" not in answer, answer["error"][-3000:]
    for suffix in ("weight", "weight_scale"):
        loaded = sum(total for name, total in answer["byte_sums"].items() if name.endswith(suffix))
        assert loaded == byte_sum(tensors_in(export), suffix)


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("amx_tile"), reason="vLLM's CPU kernel for blocks needs AMX")
@pytest.mark.parametrize("job", ["dense blocks", "short blocks"])
def test_vllm_predicts_what_we_measured(job, results, vllm):
    def of_the_tokens(logits):
        return logits.float().log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]

    result = results[job]
    answer = vllm("predict", result.model_path, tokens=TOKENS)
    assert "error" not in answer, answer["error"][-3000:]
    ours = of_the_tokens(export_logits(result, TOKENS))
    # That kernel leaves the activations in 16 bits, so the yardstick is what quantization itself changes.
    effect = (of_the_tokens(source_logits(exporter_of(result).plan.source.folder, TOKENS)) - ours).abs().mean()
    assert (torch.tensor(answer["logprobs"]) - ours).abs().mean() < effect


@pytest.mark.parametrize(
    ("model_type", "excluded", "message"),
    [
        ("llama", "[]", "output_partition_size = 64 is not divisible"),
        ("phi3", "[]", "output_partition_size = 64 is not divisible"),
        ("qwen3_moe", "[*self_attn]", "gate's and up's weight = 64 is not divisible"),
        ("granitemoehybrid", "[*self_attn]", "output_partition_size = 16 is not divisible"),
    ],
)
def test_vllm_refuses_the_widths_that_we_refuse(model_type, excluded, message, model, vllm, tmp_path):
    words = ["recipe=fp8_block", "gpu=mi300x", f"model={model(model_type)}", f"recipe.exclude_layers={excluded}"]
    # Layers that get the scheme by name are not left in 16 bits.
    verdict = judge(request_from([*words, "recipe.layers={model.layers.*: fp8_block}"]))
    assert any("does not divide by 128" in refusal.message for refusal in verdict.refusals)
    exporter_for(verdict.plan).write([], tmp_path / "export")
    assert message in vllm("load", tmp_path / "export").get("error", "it loaded")
