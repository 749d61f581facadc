"""What the plan refuses, vLLM refuses too. Each export is made by going round the plan's verdict."""

import pytest
from plans import exporter_for

from hyperquant.config.compose import request_from
from hyperquant.jobs.planner import judge

pytestmark = [pytest.mark.engines, pytest.mark.guard]


@pytest.mark.parametrize(
    ("model_type", "words", "ours", "theirs"),
    [
        ("llama", ["recipe.exclude_layers=[*k_proj]"], "fuses q, k and v", "has no attribute 'data'"),
        ("llama", ["recipe.layers={*up_proj:int4_wo_32}"], "fuses gate and up", "requires all to use the same scheme"),
        ("mixtral", ["recipe.exclude_layers=[*experts.2*]"], "fuses a block's experts", "has no parameter"),
        ("mistral", ["recipe.layers={lm_head:ptpc_int8}"], "quantized head", "lm_head.weight_"),
        ("granitemoe", ["recipe.layers={*router*:ptpc_int8}"], "quantized router", "router"),
        ("llama", ["recipe.kv_cache=fp8", "recipe.template.kv_layers=[*o_proj]"], "scales on o_proj", "output_scale"),
        ("llama", ["recipe.attention=fp8"], "needs an FP8 KV cache", "requires all to use the same scheme"),
        ("llama", ["recipe.scheme=int4_wo_per_channel"], "only in groups", "group_size"),
        ("llama", ["recipe.scheme=amdfp4"], "AMDFP4", "No quark compatible scheme"),
    ],
)
def test_a_rule_of_the_loader(model_type, words, ours, theirs, model, vllm, tmp_path):
    verdict = judge(request_from(["recipe=ptpc_int8", "gpu=mi300x", f"model={model(model_type)}", *words]))
    assert any(ours in refusal.message for refusal in verdict.refusals)
    batches = [[list(range(2, 200))]]
    exporter_for(verdict.plan).write(batches, tmp_path / "export")
    assert theirs in vllm("load", tmp_path / "export").get("error", "it loaded")


@pytest.mark.parametrize(
    ("scheme", "tp", "ours", "theirs"),
    [
        ("ptpc_int8", 3, "attention heads", "divisible by tensor parallel size"),
        ("int4_wo_128", 2, "does not divide by 128", "input_size_per_partition"),
    ],
)
def test_a_rule_of_tensor_parallelism(scheme, tp, ours, theirs, quantized, model, vllm):
    words = [f"recipe.scheme={scheme}", "recipe.kv_cache=null"]
    verdict = judge(request_from(["recipe=fp8", "gpu=cpu", f"model={model()}", f"tp={tp}", *words]))
    assert any(ours in refusal.message for refusal in verdict.refusals)
    assert theirs in vllm("predict", quantized("llama", *words).model_path, tokens=[0, 5], tp=tp).get(
        "error", "it loaded"
    )
