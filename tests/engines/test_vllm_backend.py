"""Tasks scored by a real vLLM server."""

import json
from pathlib import Path

import psutil
import pytest

from hyperquant.config.compose import request_from
from hyperquant.serve.server import serving

pytestmark = [pytest.mark.engines, pytest.mark.guard]


def test_vllm_and_a_running_server_score_as_transformers_does(cli, model, text, task_dir, vllm_on_a_cpu):
    job = ["recipe=ptpc_fp8", "gpu=cpu", f"model={model()}", *text, "output_dir=run"]
    tasks = [f"task_dir={task_dir}", "recipe.evaluation.tasks=[pick,read,write]", "recipe.evaluation.max_gap=null"]

    def scores(done):
        assert done.code == 0, done.err
        rows = json.loads(Path("run/result.json").read_text())["recovery"]
        return [row[side] for row in rows if row["task"] == "read" for side in ("source", "quantized")]

    expected = scores(cli(*job, *tasks))
    assert scores(cli("evaluate", "run", *tasks, "recipe.evaluation.backend=vllm", *vllm_on_a_cpu)) == pytest.approx(
        expected, rel=0.01
    )
    assert not [child for child in psutil.Process().children(recursive=True) if "serve" in child.cmdline()]

    request = request_from([*job, *vllm_on_a_cpu])
    with (
        serving(request, model(), quantized=False) as source,
        serving(request, Path("run/model").resolve(), True) as export,
    ):
        on_servers = ["evaluate", "run", *tasks, "recipe.evaluation.backend=server"]
        assert scores(cli(*on_servers, f"source_url={source}", f"export_url={export}/v1")) == pytest.approx(
            expected, rel=0.01
        )
        assert cli(*on_servers, f"source_url={export}", f"export_url={source}").code == 2

        alone = ["evaluate", "run", "recipe.evaluation.tasks=[]", "recipe.evaluation.backend=auto", tasks[0]]
        for url, code in [(export, 0), (source, 4)]:
            done = cli(*alone, f"export_url={url}")
            assert done.code == code, done.out + done.err
