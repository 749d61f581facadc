"""The command that serves an export."""

import re
import shlex

import pytest

from hyperquant.config import catalog
from hyperquant.config.compose import request_from
from hyperquant.core.conf import names_in
from hyperquant.core.console import console
from hyperquant.core.progress import Progress
from hyperquant.jobs.folder import RunFolder
from hyperquant.jobs.job import Job
from hyperquant.jobs.planner import judge
from hyperquant.report.card import _serving_section
from hyperquant.serve.command import serve_command


def test_the_serve_command_has_the_gpus_rocm_settings():
    commands = [
        serve_command(request_from(["recipe=fp8", f"gpu={g}", "engine=sglang"]), "M") for g in ("mi300x", "h100")
    ]
    assert commands == [
        f"{setting}sglang serve --model-path M --kv-cache-dtype fp8_e4m3" for setting in ("SGLANG_USE_AITER=1 ", "")
    ]


def test_only_the_export_is_served_with_the_recipes_kv_cache():
    request = request_from(["recipe=fp8", "gpu=h100", "tp=2", "context=128", "trust_remote_code=true"])
    others = "--tensor-parallel-size 2 --max-model-len 128 --trust-remote-code"
    assert serve_command(request, "M") == f"vllm serve M --kv-cache-dtype fp8 {others}"
    assert serve_command(request, "M", quantized=False) == f"vllm serve M {others}"


@pytest.mark.parametrize("name", names_in("engines"))
def test_a_rule_has_the_flags_that_it_asks_for_and_asks_for_no_variable(name):
    engine = catalog.engine(name)
    for rule in (*engine.rules, *engine.kv_cache, *engine.attention, *engine.online_rotation):
        if rule.support != "unsupported":
            assert re.findall(r"--[a-z-]+ \w+", rule.why) == re.findall(r"--[a-z-]+ \w+", " ".join(rule.flags))
            assert not re.search(r"\b[A-Z_]{4,}=", rule.why)


@pytest.mark.parametrize("gpu", ["mi300x", "l40s", "h100"])
@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("llama", ["recipe=fp8", "recipe.attention=fp8"]),
        ("llama", ["recipe=mxfp4"]),
        ("mixtral", ["recipe=mxfp4"]),
        ("mixtral", ["recipe=ptpc_fp8", "recipe.layers={experts:mxfp4}"]),
        ("mixtral", ["recipe=mxfp4", "recipe.exclude_layers=[experts]"]),
    ],
)
def test_the_command_has_the_flags_that_the_plan_advises_and_no_others(gpu, family, words, model):
    verdict = judge(request_from([*words, f"gpu={gpu}", f"model={model(family)}", "allow_emulated=true"]))
    assert not verdict.reasons
    plan = verdict.plan
    backend = r"--\w+-backend \w+"
    command = serve_command(plan.request, "M", source=plan.source)
    assert re.findall(backend, command) == re.findall(backend, " ".join(verdict.warnings))
    assert "backend" not in serve_command(plan.request, "M", quantized=False, source=plan.source)


def test_a_model_that_overflows_fp16_is_served_in_fp32(tmp_path):
    request = request_from(["recipe=int4_gptq", "gpu=t4", "model=a/b"])
    job = Job(request, RunFolder(tmp_path), Progress(console()))
    job.note(largest_activation=1e5)
    job.advise()
    assert "Serve it in FP32" in job.result.warnings[0]
    assert job.result.serve_command == f"vllm serve {tmp_path}/model --dtype float32"


def test_llama_server_is_named_so_that_a_shell_finds_it_but_no_card_has_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "my data"))
    monkeypatch.setenv("PATH", str(tmp_path / "none"))
    program = tmp_path / "my data/hyperquant/llama.cpp/bin/llama-server"
    program.parent.mkdir(parents=True)
    program.touch(mode=0o755)
    request = request_from(["recipe=gguf_q8_0", "gpu=cpu", "model=a/b"])
    export = f"{tmp_path}/run/model/b.gguf"
    command = serve_command(request, export)
    assert shlex.split(command) == [str(program), "--model", export]

    job = Job(request, RunFolder(tmp_path / "run"), Progress(console()))
    job.note(serve_command=command, model_path=export)
    assert "```sh\nllama-server --model b.gguf\n```" in _serving_section(job.result, None)
    assert "hf download a/c b.gguf --local-dir .\nllama-server --model b.gguf\n" in _serving_section(job.result, "a/c")
    monkeypatch.setenv("PATH", str(program.parent))
    assert serve_command(request, "M") == "llama-server --model M"
    named = request.model_copy(update={"engine_path": "env/server"})
    assert serve_command(named, "M") == f"{tmp_path}/env/server --model M"


def test_compressed_tensors_does_not_get_the_flags_of_quarks_loader(model):
    words = ["recipe=mxfp4", "gpu=h100", f"model={model('mixtral')}"]
    for export_format, has_flag in (("safetensors", True), ("compressed-tensors", False)):
        verdict = judge(request_from([*words, f"recipe.export.format={export_format}"]))
        assert verdict.reasons == []
        plan = verdict.plan
        assert ("--moe-backend" in serve_command(plan.request, "M", source=plan.source)) == has_flag
