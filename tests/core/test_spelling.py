"""Did-you-mean offers a name that the user may have meant, and never an unrelated one."""

import re

import pytest

from hyperquant.core.spelling import nearest

TASKS = ["gsm8k", "gsm8k_cot", "hellaswag", "ifeval", "mmlu", "mmlu_pro", "arc_easy", "arc_challenge", "drop", "wsc"]
# A command line with one wrong word, and what is offered in its place.
TYPOS = {
    "recipe=fp88": "fp8",
    "recipe=pf8": "fp8",
    "recipe=ptpc-fp8": "ptpc_fp8",
    "recipe=awq_int4": "int4_awq",
    "recipe=int4": "int4_awq, int4_gptq or int4_moe",
    "recipe=gguf": "gguf_q8_0",
    "recipe=fp16": None,
    "recipe=fp4": None,
    "recipe=team": None,
    "recipe=smoothquant": None,
    "gpu=mi355": "mi355x",
    "gpu=mi3000x": "mi300x",
    "gpu=NVIDIA-H100": "h100",
    "gpu=l40": "l40s",
    "gpu=v100": None,
    "gpu=a10": None,
    "gpu=mi100": None,
    "gpu=rtx4090": None,
    "gpu=tpu": None,
    "recipe.scheme=mxpf4": "mxfp4",
    "recipe.scheme=ptcp_int8": "ptpc_int8",
    "recipe.scheme=int3": None,
    "recipe.scheme=uint4_wo_16": None,
    "recipe.scheme=float": None,
    "recipe.algorithm=gtpq": "gptq",
    "recipe.algorithm=smooth": "smoothquant",
    "recipe.algorithm=autoround": None,
    "recipe.algorithm=hqq": None,
    "engine=vlm": "vllm",
    "engine=llama.cpp": "llamacpp",
    "engine=tensorrt": None,
    "modle=x": "model",
    "output=x": "output_dir",
    "recipe.kvcache=fp8": "kv_cache",
    "recipe.exclude=[a]": "exclude_layers",
    "recipe.calib.samples=1": "calibration",
    "recipe.calibration.num_samples=1": "samples",
    "dataset=x": "recipe.calibration.dataset",
    "recipe.max_gpa=0.1": "evaluation.max_gap",
    "bits=4": None,
    "token=x": None,
    "recipe.group_size=32": None,
    "recipe.calibration.dataset=wikitxt": "wikitext",
    "recipe.calibration.dataset=genral": "general",
    "quantize=fp8, exlude lm_head": "exclude",
    "quantize=fp8, smothquant": "smoothquant",
    "quantize=fp8, simple": None,
    "quantize=fp8, clean it up": None,
    "quantize=fp16": None,
}
COMMANDS = {"pln": "plan", "verfiy": "verify", "eval": "evaluate", "benchmark": "bench", "convert": None, "test": None}


def offered(done):
    assert done.code == 2
    found = re.search(r"Did you mean (.*?)\?", done.err + done.out)
    return found and found[1]


@pytest.mark.parametrize("word", TYPOS)
def test_a_wrong_word(word, cli):
    assert offered(cli("plan", "recipe=fp8", "gpu=mi300x", "params=1b", word)) == TYPOS[word]


@pytest.mark.parametrize("word", COMMANDS)
def test_a_wrong_command(word, cli):
    assert offered(cli(word)) == COMMANDS[word]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("gsm8", ["gsm8k"]),
        ("GSM-8K", ["gsm8k"]),
        ("helaswag", ["hellaswag"]),
        ("arc", ["arc_challenge", "arc_easy"]),
        ("mmul", ["mmlu"]),
        ("prop", []),
        ("my_eval", []),
        ("", []),
        ("x" * 100_000, []),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_task(word, expected):
    assert nearest(word, TASKS) == expected
