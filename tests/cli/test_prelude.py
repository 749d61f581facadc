"""The quantization step of a pipeline."""

import json
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from helpers import ROOT, command

from hyperquant import RequestError
from hyperquant.cli.prelude import _require_hand_over, with_model

SHOW = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)])); sys.exit(7)"
ON = {"HYPERLOOM_QUANTIZE_ENABLED": "Yes"}


@pytest.fixture
def prelude(model, text):
    def run(*words, **variables):
        tail = ["--", sys.executable, "-c", SHOW, "--model", "old", "--model=old", "--model-name", "$HOME; x"]
        done = command("prelude", "--model", model(), *text, *words, *tail, env=os.environ | variables)
        ran = json.loads(done.stdout.splitlines()[-1]) if done.returncode == 7 else (None, None)
        return done, *ran

    return run


@pytest.mark.slow
def test_the_command_gets_the_export(prelude):
    done, words, variables = prelude(
        "--quantize-scheme", "ptpc_fp8", **ON, GPU_TYPE="MI300X", HYPERLOOM_QUANTIZATION_SKIPPED="old"
    )
    assert done.returncode == 7, done.stderr
    export = variables["MODEL_PATH"]
    assert "quantization_config" in Path(export, "config.json").read_text()
    assert words == ["--model", export, f"--model={export}", "--model-name", "$HOME; x"]
    assert "HYPERLOOM_QUANTIZATION_SKIPPED" not in variables


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "variables", "reason"),
    [
        (["--quantize", "fp8"], {}, "HYPERLOOM_QUANTIZE_ENABLED"),
        (["--quantize-scheme", "fp8"], {"HYPERLOOM_QUANTIZE_ENABLED": "0"}, "HYPERLOOM_QUANTIZE_ENABLED"),
        (["--quantize-scheme", "nf4"], ON | {"GPU_TYPE": "mi355x"}, "vLLM does not load"),
        (["--quantize-scheme", "mxfp4"], ON | {"GPU_TYPE": "mi300x"}, "emulated on mi300x"),
        (["--quantize-scheme", "fp8", "--gpu-type", "mi210"], ON | {"GPU_TYPE": "mi355x"}, "unsupported on mi210"),
    ],
)
def test_a_skip_is_announced_and_goes_on_with_the_source(words, variables, reason, prelude, model):
    done, words, variables = prelude(*words, **variables)
    assert done.stdout.startswith(f"QUANTIZATION_SKIPPED: {variables['HYPERLOOM_QUANTIZATION_SKIPPED']}\n")
    assert reason in variables["HYPERLOOM_QUANTIZATION_SKIPPED"]
    assert words[1] == variables["MODEL_PATH"] == str(model())


@pytest.mark.slow
@pytest.mark.parametrize("words", [[], ["--quantize-scheme", "None"], ["--quantize", " "]])
def test_no_request_is_no_skip(words, prelude, model):
    done, _, variables = prelude(*words, **ON)
    assert "SKIPPED" not in done.stdout
    assert variables["MODEL_PATH"] == str(model())


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["--quantize", "something good"],
        ["--quantize", "mxfp4", "--gpu-type", "mi300x"],
        ["--quantize-scheme", "fp9"],
        ["--quantize-scheme", "fp8", "--gpu-type", "voodoo"],
        ["--quantize-scheme", "fp8", "--model", "./missing"],
        ["--quantise", "fp8"],
    ],
)
def test_any_failure_is_exit_3_and_the_command_does_not_run(words, prelude):
    done, _, _ = prelude(*words, **ON)
    assert (done.returncode, done.stdout) == (3, "")
    assert "Traceback" not in done.stderr


@pytest.mark.slow
@pytest.mark.long
def test_a_missing_quark_is_exit_3_with_its_fix(prelude, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['quark'] = None")
    done, _, _ = prelude("--quantize", "fp8", "--gpu-type", "mi300x", **ON, PYTHONPATH=f"{tmp_path}{os.pathsep}{ROOT}")
    assert done.returncode == 3
    assert "AMD Quark is not installed" in done.stderr


def test_a_scheme_that_does_not_suit_only_the_experts_is_a_skip(cli, model, monkeypatch):
    monkeypatch.setenv("HYPERLOOM_QUANTIZE_ENABLED", "on")
    done = cli("prelude", "--model", model("mixtral"), "--quantize-scheme", "mxfp6_e2m3", "--gpu-type", "h100")
    assert done.out.startswith("QUANTIZATION_SKIPPED: mxfp6_e2m3 for experts is emulated")


@pytest.mark.slow
def test_with_no_command_the_last_line_is_the_model(cli, model, text, monkeypatch):
    words = ["prelude", "--model", model(), "--quantize", "fp8, fp8 kv cache", *text]
    assert cli(*words).out.splitlines()[-1] == str(model())
    monkeypatch.setenv("HYPERLOOM_QUANTIZE_ENABLED", "1")
    refused = cli(*words)
    assert (refused.code, "No GPU is named" in refused.err) == (3, True)
    monkeypatch.setenv("GPU_TYPE", "mi300x")
    done = cli(*words)
    assert Path(done.out.splitlines()[-1], "model.safetensors.index.json").exists()
    assert cli(*words, "--", "no-such-program").code == 3


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("vllm serve source --port 1", "vllm serve EXPORT --port 1"),
        ("vllm serve ./source/ --served-model-name source", "vllm serve EXPORT --served-model-name source"),
        ("python -m sglang.launch_server --model-path source", "python -m sglang.launch_server --model-path EXPORT"),
        ("serve source --served-model-name a source", "serve EXPORT --served-model-name a source"),
        ("serve --model-path=other --weights=source", "serve --model-path=EXPORT --weights=EXPORT"),
    ],
)
def test_the_export_takes_the_sources_place_however_the_command_names_it(given, expected):
    Path("source").mkdir()
    assert with_model(given.split(), "source", "EXPORT") == expected.split()


def test_a_source_inside_a_shells_command_is_refused_before_the_work(cli, model, monkeypatch):
    monkeypatch.setenv("HYPERLOOM_QUANTIZE_ENABLED", "1")
    words = ["prelude", "--model", model(), "--quantize", "fp8", "--gpu-type", "mi300x"]
    done = cli(*words, "--", "sh", "-c", f"vllm serve {model()} --port 1")
    assert (done.code, "$MODEL_PATH" in done.err, Path("outputs").exists()) == (3, True, False)


@pytest.mark.parametrize(
    ("word", "is_refused"),
    [
        ("pretrained=m,dtype=auto", True),
        ("vllm serve ./m", True),
        ("vllm serve $MODEL_PATH --served-model-name m", False),
        ("python -m serve --max m2", False),
    ],
)
def test_the_source_is_found_inside_a_longer_word(word, is_refused):
    with pytest.raises(RequestError) if is_refused else nullcontext():
        _require_hand_over(["sh", "-c", word], "m")
