"""All of `bench` that needs no engine. tests/engines/test_bench_for_real.py has the rest."""

import json
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
from helpers import COMMAND

from hyperquant import RunError
from hyperquant.config.compose import request_from
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import RequestError
from hyperquant.core.measurements import Answer, Load, Speed, SpeedPoint
from hyperquant.model.from_config import stand_in
from hyperquant.report.page import run_page
from hyperquant.serve.bench import _server_context, require_sense
from hyperquant.serve.load import read_figures

# The keys that SGLang 1.0.1 writes, as one line of JSON. It has no count of failures.
OF_SGLANG = {"completed": 6, "request_throughput": 2.0, "output_throughput": 64.0, "total_throughput": 192.0} | {
    f"{statistic}_{figure}_ms": value
    for value, (figure, statistic) in enumerate((f, s) for f in ("ttft", "tpot") for s in ("mean", "median", "p99"))
}


def of_sglang(requests, **changes):
    return read_figures(read_conf("generators")["sglang"], json.dumps(OF_SGLANG | changes) + "\n", requests)


@pytest.fixture
def run(quantized):
    return shutil.copytree(quantized("llama").run_folder, Path("run").resolve())


def test_sglangs_result_is_read():
    figures = of_sglang(8)
    assert (figures.failed, figures.total_tokens_per_second) == (2, 192)
    assert (figures.ttft_median_ms, figures.ttft_p99_ms, figures.tpot_median_ms, figures.tpot_p99_ms) == (1, 2, 4, 5)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["engine_path=./absent"], "There is no program ./absent"),
        ([f"engine_path={sys.executable}", "bench.generator_path=./absent"], "no load generator"),
        (["bench.input_len=500"], "the model takes fewer than 512"),
        (["bench.concurrency=[]"], "bench.concurrency"),
        (["bench.concurrency=[0]"], "bench.concurrency"),
        (["bench.output_len=1"], "no time per token"),
        (["bench.requests=2"], "below the concurrency"),
        (["bench.concurency=2"], "Did you mean concurrency"),
        (["engine=llamacpp"], "does not load a Quark checkpoint"),
        (["engine=transformers"], "does not start transformers"),
        (["recipe.scheme=int8"], "made already"),
    ],
)
def test_a_wrong_benchmark_is_refused(words, reason, run, cli):
    done = cli("bench", run, "bench.input_len=32", *words)
    assert (done.code, reason in done.err) == (2, True), done.err


@pytest.mark.parametrize(
    ("word", "made_for", "other"),
    [("recipe.scheme=mxfp8", "vllm", "sglang"), ("recipe.layers={*mlp:fp8_block}", "sglang", "vllm")],
)
def test_an_export_whose_scales_have_the_other_engines_names_is_refused(word, made_for, other, quantized, cli):
    folder = quantized("qwen2", word, f"engine={made_for}", recipe="ptpc_fp8").run_folder
    words = ["bench", folder, "bench.input_len=32", "engine_path=./absent"]
    done = cli(*words, f"engine={other}")
    assert (done.code, "would not find the scales" in done.err) == (2, True), done.err
    assert "There is no program" in cli(*words).err


def test_a_rotated_export_is_not_benchmarked_in_an_engine_that_does_not_rotate(quantized, cli):
    folder = quantized("llama", "recipe.algorithm=online_rotation", recipe="mxfp4").run_folder
    done = cli("bench", folder, "engine=sglang", "engine_path=./absent")
    assert (done.code, "needs its inputs rotated" in done.err) == (2, True), done.err


def test_a_job_or_a_sweep_that_could_not_end_with_its_benchmark_does_not_start(cli, model):
    words = ["recipe=ptpc_fp8", "gpu=mi355x", f"model={model()}", "bench.enabled=true", "bench.input_len=32"]
    assert cli(*words, "engine_path=./absent").code == cli("-m", *words, "engine_path=./absent").code == 2
    assert not list(Path().rglob("*.safetensors"))


def test_a_server_that_does_not_start_gives_its_cause_and_the_run_is_kept(run, cli):
    before = (run / "result.json").read_bytes()
    Path("engine").write_text("#!/bin/sh\necho 'ValueError: no kernel' >&2; echo 'RuntimeError: it died'; exit 1\n")
    Path("engine").chmod(0o755)
    done = cli("bench", run, "bench.input_len=32", "engine_path=./engine")
    assert (done.code, "It did not start: ValueError: no kernel" in done.err) == (3, True), done.err
    assert (run / "result.json").read_bytes() == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_whatever_stops_the_command_ends_its_server(stop, run):
    Path("engine").write_text("#!/bin/sh\necho $$ > new; mv new pid; exec sleep 600\n")
    Path("engine").chmod(0o755)
    words = [*COMMAND, "bench", run, "bench.input_len=32", "engine_path=./engine"]
    with subprocess.Popen(words, preexec_fn=partial(signal.signal, stop, signal.SIG_DFL)) as process:
        while process.poll() is None and not Path("pid").exists():
            time.sleep(0.05)
        process.send_signal(stop)
    assert (process.returncode, psutil.pid_exists(int(Path("pid").read_text()))) == (130, False)


def test_an_export_that_talks_nonsense_is_caught():
    def beside_the_sources(export):
        pairs = zip([" Paris, which", " six", " time there", " much"], export, strict=True)
        return tuple(Answer(prompt="a", source=of_source, export=of_export) for of_source, of_export in pairs)

    require_sense(beside_the_sources([" Paris, and", " ten", " day", " good"]))
    for nonsense in (["!!!!"] * 4, [""] * 4):
        with pytest.raises(RunError, match="4 of 4 answers"):
            require_sense(beside_the_sources(nonsense))


def test_speed_is_shown_beside_size_and_accuracy(run, cli, quantized):
    load = Load(input_len=32, output_len=16, concurrency=2, requests=6, seed=0)
    points = (SpeedPoint.of(load, of_sglang(6), of_sglang(n, output_throughput=rate)) for n, rate in ((6, 96), (8, 70)))
    answers = (Answer(prompt="a", source="b", export="<script>"),)
    speed = Speed(engine="SGLang", generator="sglang", answers=answers, points=tuple(points))
    assert [point.speed_up for point in speed.points] == [1.5, None]
    result = quantized("llama").model_copy(update={"speed": speed})
    (run / "result.json").write_text(result.model_dump_json())
    assert "| 96.0 | 1.50x |" in cli("compare", run, "--markdown").out
    recipe = request_from(["recipe=fp8", "gpu=mi355x"]).recipe
    for page in (run_page(result, recipe), cli("compare", run, "--format", "html").out):
        assert ("Output tokens a second" in page, "<script>" in page) == (True, False)


def test_a_stretched_rope_makes_room_for_longer_requests():
    request = request_from(["recipe=ptpc_fp8", "gpu=mi300x", "bench.input_len=40000"])
    model = stand_in(1e9)
    with pytest.raises(RequestError, match="fewer than 32,768"):
        _server_context(request, model)
    stretched = replace(model, config=model.config | {"rope_scaling": {"rope_type": "linear", "factor": 2}})
    assert 40000 < _server_context(request, stretched) <= 65536
