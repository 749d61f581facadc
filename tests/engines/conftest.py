import json
import os
import subprocess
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


@pytest.fixture(scope="session")
def vllm_process():
    script = [ROOT / ".venv-vllm/bin/python", Path(__file__).with_name("in_vllm.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(script, env=os.environ | VLLM_ENVIRONMENT, text=True, cwd=ROOT, **pipes) as process:
        yield process


@pytest.fixture
def vllm(vllm_process, tmp_path):
    """vllm(task, folder, ...) runs a task of in_vllm.py in vLLM's own venv, and gives its answer."""

    def run(task, folder, **arguments):
        answer, log = tmp_path / "answer.json", tmp_path / "vllm.log"
        answer.unlink(missing_ok=True)
        request = {"task": task, "folder": str(folder), "answer": str(answer), "log": str(log), **arguments}
        print(json.dumps(request), file=vllm_process.stdin, flush=True)
        assert "answered\n" in vllm_process.stdout
        return json.loads(answer.read_text()) if answer.exists() else {"error": log.read_text()}

    return run


@pytest.fixture
def vllm_on_a_cpu(monkeypatch):
    """The overrides that let hyperquant start this vLLM."""
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    flags = "--enforce-eager,--kv-cache-memory-bytes,200000000,--gpu-memory-utilization,0.1"
    return [f"engine_path={ROOT}/.venv-vllm/bin/vllm", f"engine_args=[{flags}]"]
