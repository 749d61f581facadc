"""Exports in the real vLLM."""

import pytest
import torch
import transformers
from helpers import config_of, tensors_in
from plain_quark import export_with_quark
from plans import export_logits, source_logits

import hyperquant

pytestmark = [pytest.mark.engines, pytest.mark.guard]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = [0, *range(200, 260)]
NO_KV = "recipe.kv_cache=null"
NEEDS_VNNI = pytest.mark.skipif(
    not any(torch.cpu.get_capabilities().get(name) for name in ("avx_vnni", "avx512_vnni")),
    reason="without VNNI, vLLM's INT8 product saturates, so it is not the product that we measured",
)
NEEDS_AVX512 = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="vLLM's 4-bit CPU kernel needs AVX-512"
)


def logprobs_of_the_tokens(logits):
    return logits.float().log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]


@pytest.mark.parametrize(
    ("model_type", "words"),
    [
        ("granitemoehybrid", ["recipe.scheme=ptpc_fp8", "recipe.exclude_layers=[*block_sparse_moe]"]),
        (
            "granitemoehybrid",
            ["recipe.scheme=ptpc_fp8", "recipe.exclude_layers=[*experts*]", "recipe.algorithm=rotation"],
        ),
        (
            "qwen2",
            ["recipe.scheme=ptpc_fp8", "recipe.algorithm=[rotation,awq]", "recipe.exclude_layers=[*0.self_attn]"],
        ),
        pytest.param("llama", ["recipe.scheme=ptpc_int8"], marks=NEEDS_VNNI),
        ("llama", ["recipe.scheme=ptpc_fp8"]),
        pytest.param(
            "llama", ["recipe.scheme=uint4_wo_32", "recipe.layers={*down_proj:ptpc_int8}"], marks=NEEDS_AVX512
        ),
    ],
)
def test_vllm_predicts_what_we_measured(model_type, words, quantized, model, vllm):
    result = quantized(model_type, NO_KV, *words)
    answer = vllm("predict", result.model_path, tokens=TOKENS)
    assert "error" not in answer, answer["error"][-3000:]
    ours = logprobs_of_the_tokens(export_logits(result, TOKENS))
    # The two round their activations independently, so the yardstick is what quantization itself changes.
    effect = (logprobs_of_the_tokens(source_logits(model(model_type), TOKENS)) - ours).abs().mean()
    assert (torch.tensor(answer["logprobs"]) - ours).abs().mean() < effect


@pytest.mark.parametrize("recipe", ["ptpc_int8", "ptpc_fp8"])
def test_smollm2_answers(recipe, vllm):
    result = hyperquant.run(recipe, "cpu", model=SMOLLM, output_dir="run", overrides=["recipe.evaluation.text=null"])
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(chat, add_generation_prompt=True)
    answer = vllm("predict", result.model_path, tokens=tokens["input_ids"])
    assert "Paris" in answer.get("text", ""), answer


@pytest.mark.parametrize(
    ("goal", "mixed"),
    [
        (["recipe.goal.max_gb=0.2", "recipe.goal.schemes=[ptpc_fp8]"], {"ptpc_fp8", None}),
        pytest.param(
            ["recipe.goal.max_gb=0.135", "recipe.goal.schemes=[ptpc_fp8,uint4_wo_32]"],
            {"ptpc_fp8", "uint4_wo_32"},
            marks=NEEDS_AVX512,
        ),
    ],
)
def test_a_searched_mixture_answers(goal, mixed, text, vllm):
    words = [*text, *goal, "recipe.evaluation.text=null"]
    result = hyperquant.run("auto", "cpu", model=SMOLLM, output_dir="run", overrides=words)
    assert {group.chosen for group in result.search.sensitivity} >= mixed
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM).encode("The capital of France is")
    answer = vllm("predict", result.model_path, tokens=tokens)
    assert "Paris" in answer.get("text", ""), answer


def assert_all_is_loaded(export, answer):
    assert "error" not in answer, answer["error"][-3000:]
    sums = answer["byte_sums"]
    unfilled = [name for name, total in sums.items() if total == 0]
    # Attention's own scales are optional, and the zero points of a signed format are zero.
    optional = ("q_scale", "prob_scale", "zero_point")
    if not config_of(export)["quantization_config"]["kv_cache_quant_config"]:
        optional += ("k_scale", "v_scale")
    assert [name for name in unfilled if not name.endswith(optional)] == []
    tensors = tensors_in(export)
    packed = [tensor for name, tensor in tensors.items() if name.endswith(".weight") and f"{name}_scale" in tensors]
    loaded = [total for name, total in sums.items() if name.endswith("weight") and f"{name}_scale" in sums]
    assert sum(loaded) == sum(int(tensor.view(torch.uint8).sum()) for tensor in packed)


@pytest.mark.parametrize(
    ("model_type", "recipe", "words"),
    [
        ("granitemoehybrid", "granite_fp8", ["recipe.evaluation.tasks=[]"]),
        ("granitemoehybrid", "fp8", ["recipe.scheme=int8"]),
        ("granitemoehybrid", "fp8", ["recipe.scheme=mxfp4"]),
        ("granitemoehybrid", "fp8", ["recipe.scheme=ptpc_int8"]),
        ("granitemoe", "fp8", []),
        ("llama", "fp8", ["recipe.layers={*mlp:uint4_wo_32,*0.self_attn:int4_wo_64}"]),
        ("mixtral", "fp8", ["recipe.scheme=ptpc_fp8"]),
        ("llama", "auto", ["recipe.goal.max_gb=0.00031"]),
        ("granitemoe", "auto", ["recipe.goal.max_gb=0.0005", "recipe.goal.schemes=[ptpc_fp8,mxfp4]"]),
        ("mistral", "fp8", ["recipe.attention=fp8", "recipe.layers={*mlp:mxfp4_fp8}"]),
    ],
)
def test_the_loader_takes_every_tensor_where_the_cpu_has_no_kernel(model_type, recipe, words, quantized, vllm):
    export = quantized(model_type, *words, recipe=recipe).model_path
    assert_all_is_loaded(export, vllm("load", export))


def test_the_loader_takes_smollm2_in_static_fp8(text, vllm):
    result = hyperquant.run(
        "fp8", "mi355x", model=SMOLLM, output_dir="run", overrides=[*text, "recipe.evaluation.text=null"]
    )
    assert_all_is_loaded(result.model_path, vllm("load", result.model_path))


def test_quarks_own_granite_export_does_not_load(model, vllm, tmp_path):
    export = export_with_quark(model("granitemoehybrid"), tmp_path / "quark", "fp8", [TOKENS])
    assert "KeyError: 'layers.0.block_sparse_moe.router.weight'" in vllm("load", export)["error"]
