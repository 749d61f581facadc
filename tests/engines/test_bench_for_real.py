"""`bench` with real engines and real load generators."""

import json
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from helpers import COMMAND, ROOT

from hyperquant.config.compose import request_from
from hyperquant.core.run_files import read_result
from hyperquant.serve.server import serving

pytestmark = pytest.mark.engines
JOB = ["gpu=cpu", "model=HuggingFaceTB/SmolLM2-135M-Instruct", "recipe.evaluation.text=null"]
LOAD = ["bench.concurrency=[2]", "bench.input_len=16", "bench.output_len=8", "bench.requests=4"]
GUIDELLM = f"bench.generator_path={ROOT}/.venv-guidellm/bin/guidellm"


def assert_measured(run):
    (point,) = read_result(Path(run)).speed.points
    for got in (point.source, point.export):
        assert (got.completed, got.failed) == (4, 0)
        assert got.total_tokens_per_second == pytest.approx(3 * got.output_tokens_per_second, rel=0.25)
        assert got.output_tokens_per_second == pytest.approx(8 * got.requests_per_second, rel=0.15)
        assert 0 < got.tpot_median_ms <= got.tpot_p99_ms
        assert 0 < got.ttft_median_ms <= got.ttft_p99_ms
    assert "Output tokens a second" in Path(run, "report.html").read_text()


def servers():
    return [child for child in psutil.Process().children(recursive=True) if "--port" in child.cmdline()]


def test_vllm(cli, vllm_on_a_cpu):
    done = cli("recipe=ptpc_int8", *JOB, "output_dir=run", "bench.enabled=true", *LOAD, *vllm_on_a_cpu)
    assert done.code == 0, done.err
    assert_measured("run")
    assert not servers()


def test_llama_server_in_a_sweep_then_running_servers_then_ctrl_c(cli):
    sweep = ["-m", "recipe=gguf_q8_0", *JOB, "output_dir=sweep", "bench.enabled=true", *LOAD, GUIDELLM]
    done, run = cli(*sweep), Path("sweep/gguf_q8_0-cpu")
    assert (done.code, "speed-up" in done.out) == (0, True), done.err
    assert_measured(run)
    assert not servers()
    assert "Starting llama.cpp" not in cli(*sweep).err

    request = request_from(["recipe=gguf_q8_0", "gpu=cpu", "context=512"])
    with serving(request, Path(read_result(run).model_path), True) as url:
        beside = ["output_dir=other", "hydra/launcher=parallel", f"source_url={url}"]
        assert cli(*sweep, *beside).code == 0
        assert_measured("other/gguf_q8_0-cpu")
        done = cli("bench", run, f"source_url={url}", f"export_url={url}/v1", *LOAD, GUIDELLM)
    assert (done.code, read_result(run).speed.engine) == (0, "running servers"), done.err

    before = json.loads((run / "result.json").read_text())
    words = [*COMMAND, "bench", run, *LOAD, GUIDELLM]
    heeding = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.default_int_handler)}
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, **heeding) as process:
        assert any("Starting llama.cpp" in line for line in process.stderr)
        started = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert started
    assert not any(child.is_running() for child in started)
    assert json.loads((run / "result.json").read_text()) == before
    assert not list(run.glob(".source-*"))

    done = cli("bench", run, *LOAD, GUIDELLM, "engine_args=[--no-such-flag]")
    assert (done.code, "invalid argument: --no-such-flag" in done.err) == (3, True)
