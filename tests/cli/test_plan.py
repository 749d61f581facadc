"""`hyperquant plan`: its verdict, its reasons and what it prints."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import command

from hyperquant.core.conf import names_in


@pytest.mark.slow
def test_plan_writes_nothing_and_prints_json_alone(model):
    done = command("plan", "recipe=fp8", "gpu=mi300x", f"model={model()}", "--json")
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["supported"], answer["reasons"]) == (0, True, [])
    assert {"pattern": "lm_head", "scheme": None, "count": 1} in answer["layers"]
    assert list(Path().iterdir()) == []


@pytest.mark.slow
def test_no_plan_imports_torch_whatever_the_format_algorithm_or_goal(model):
    plans = [
        "recipe=fp8",
        "recipe=int4_gptq recipe.algorithm=[rotation,awq,clip,gptq]",
        "recipe=gguf_q4_k_m",
        "recipe=nf4",
        "recipe.scheme=int8 recipe.export.format=onnx",
        "recipe=auto",
        "tp=1",  # With no recipe, every scheme is weighed.
    ]
    script = """
import sys
from hyperquant.cli import main

for words in sys.argv[2:]:
    assert main(["plan", "gpu=h100", "allow_emulated=true", sys.argv[1], *words.split()]) == 0, words
assert not sys.modules.keys() & {"torch", "transformers", "quark"}
"""
    subprocess.run([sys.executable, "-c", script, f"model={model()}", *plans], check=True)


@pytest.mark.slow
def test_every_reason_comes_with_a_fix(plan, cli, model):
    words = ["recipe=fp8", "gpu=t4", "tp=3", f"model={model()}", "recipe.exclude_layers=[*k_proj,typo]"]
    answer = plan(*words)
    assert (answer["code"], answer["supported"]) == (2, False)
    places = {reason["where"] for reason in answer["reasons"]}
    assert places == {"recipe.exclude_layers", "recipe.scheme", "recipe.kv_cache", "recipe.layers", "tp"}
    assert all(reason["fix"] for reason in answer["reasons"])
    job = cli(*words)
    assert all(
        reason["message"] in job.err and reason["message"] in cli("plan", *words).out for reason in answer["reasons"]
    )


@pytest.mark.parametrize("word", ["gpu=nope", "model=./nope", "params=7", "engine=llamacpp"])
def test_a_wrong_request_is_json_too(word, plan, model):
    answer = plan("recipe=fp8", "gpu=mi300x", f"model={model()}", word)
    assert (answer["code"], answer["supported"]) == (2, False)
    assert answer["reasons"]


@pytest.mark.parametrize("engine", names_in("engines"))
@pytest.mark.parametrize(
    ("kind", "scheme", "loaded_by"),
    [
        ("safetensors", "int8", ["vllm", "transformers"]),  # SGLang reads the format, but has no INT8.
        ("onnx", "int8", ["onnxruntime"]),
        ("gguf", "Q8_0", ["llamacpp"]),
        ("safetensors", "nf4", ["transformers"]),
    ],
)
@pytest.mark.slow
def test_an_engine_is_given_only_a_format_that_it_loads(kind, scheme, loaded_by, engine, plan, model):
    words = [f"recipe.scheme={scheme}", f"recipe.export.format={kind}"]
    verdict = plan(*words, f"engine={engine}", "gpu=cpu", "allow_emulated=true", f"model={model()}")
    assert verdict["supported"] == (engine in loaded_by)


@pytest.mark.parametrize(
    "words", [["recipe.evaluation.backend=server", "recipe.evaluation.tasks=[gsm8k]"], ["source_url=http://127.0.0.1"]]
)
def test_the_plan_refuses_the_backends_that_the_job_does(words, plan, cli, model):
    words = ["recipe=fp8", "gpu=mi300x", f"model={model()}", *words]
    assert plan(*words)["code"] == cli(*words).code == 2


@pytest.mark.slow
def test_a_plan_prints_on_an_ascii_terminal(model):
    done = command(
        "plan", "recipe=fp8", "gpu=mi300x", f"model={model()}", env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "longest context" in done.stdout


def test_the_plan_knows_that_the_output_folder_is_taken(plan, quantized, model):
    answer = plan("recipe=fp8", "gpu=mi300x", f"model={model()}", f"output_dir={quantized().run_folder}")
    assert (answer["code"], answer["reasons"][0]["where"]) == (2, "output_dir")
