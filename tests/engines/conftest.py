import json
import os
import subprocess
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import pytest
from helpers import ROOT

VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "2",
}
SGLANG_ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",  # It would open a socket, which one process does not need.
    "SGLANG_USE_AITER": "1",
    "OMP_NUM_THREADS": "1",
}


def start_engine(name, environment, *arguments):
    """Starts in_<name>.py in that engine's own venv."""
    script = [ROOT / f".venv-{name}/bin/python", Path(__file__).with_name(f"in_{name}.py"), *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(script, env=os.environ | environment, text=True, cwd=ROOT, **pipes)


def ask(process, scratch, task, folder, **arguments):
    """Has an engine's process run a task, and gives its answer or, if it gave none, its log as the error."""
    answer, log = scratch / "answer.json", scratch / "engine.log"
    answer.unlink(missing_ok=True)
    request = {"task": task, "folder": str(folder), "answer": str(answer), "log": str(log), **arguments}
    print(json.dumps(request), file=process.stdin, flush=True)
    assert "answered\n" in process.stdout
    return json.loads(answer.read_text()) if answer.exists() else {"error": log.read_text()}


@pytest.fixture(scope="session")
def vllm_process():
    with start_engine("vllm", VLLM_ENVIRONMENT) as process:
        yield process


@pytest.fixture
def vllm(vllm_process, tmp_path):
    """vllm(task, folder, ...) runs a task of in_vllm.py in vLLM's own venv, and gives its answer."""
    return partial(ask, vllm_process, tmp_path)


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    """sglang(gpu, folder, ...) loads the folder as SGLang does on that GPU, and gives `describe`'s answer."""
    scratch = tmp_path_factory.mktemp("sglang")
    environment = SGLANG_ENVIRONMENT | {"SGLANG_CACHE_DIR": str(scratch), "TMPDIR": str(scratch)}
    with ExitStack() as processes:

        @cache
        def process_for(gpu):
            return processes.enter_context(start_engine("sglang", environment, gpu))

        yield lambda gpu, folder, **arguments: ask(process_for(gpu), scratch, "modules", folder, **arguments)


@pytest.fixture
def vllm_on_a_cpu(monkeypatch):
    """The overrides that let hyperquant start this vLLM."""
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    flags = "--enforce-eager,--kv-cache-memory-bytes,200000000,--gpu-memory-utilization,0.1"
    return [f"engine_path={ROOT}/.venv-vllm/bin/vllm", f"engine_args=[{flags}]"]
