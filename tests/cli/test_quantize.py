"""The main command, from its words to what it prints."""

import json
from pathlib import Path

import pytest
import torch
from helpers import bytes_in, command


@pytest.fixture
def job(model, text):
    return ["recipe=fp8", "gpu=mi300x", f"model={model()}", *text]


def result_in(folder):
    return json.loads((Path(folder) / "result.json").read_text())


@pytest.mark.slow
def test_the_command_is_quiet_and_ends_with_the_table_the_path_and_the_serve_command(job, tmp_path):
    done = command(*job, "output_dir=my run", "tp=2")
    export = tmp_path / "my run/model"
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-2:] == [
        f"Model: {export}",
        f"Serve: VLLM_ROCM_USE_AITER=1 vllm serve '{export}' --kv-cache-dtype fp8 --tensor-parallel-size 2",
    ]
    assert "QUARK" not in done.stdout + done.stderr
    assert "QUARK" in Path("my run/hyperquant.log").read_text()
    result = result_in("my run")
    assert (result["format"], result["status"], result["error"], result["model_path"]) == (
        1,
        "done",
        None,
        str(export),
    )
    assert result["size"]["export_bytes"] == sum(file.stat().st_size for file in export.glob("*.safetensors"))
    assert result["versions"]["amd-quark"].startswith("0.13")
    assert {file.stat().st_mode for file in export.iterdir()} == {(export / "config.json").stat().st_mode}


def test_the_commands_quicker_import_of_quark_gives_the_same_experts(job, model, quantized):
    words = [*job, f"model={model('granitemoe')}", "gpu=mi355x", "allow_emulated=true"]
    assert command(*words, "output_dir=run").returncode == 0
    assert bytes_in("run/model") == bytes_in(quantized("granitemoe").model_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize("device", ["cuda:0", "all"])
def test_a_missing_gpu_is_an_error_and_not_a_fallback(device, job, cli):
    done = cli(*job, f"recipe.device={device}")
    assert done.code == 2
    assert "recipe.device=cpu" in done.err
