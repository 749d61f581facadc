"""`hyperquant evaluate RUN export_url=URL`: whether a running server computes the export."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import result_in
from local_server import serving
from plans import exporter_of, reloaded_source

from hyperquant.core.errors import RunError
from hyperquant.evaluate.server_check import judge_logprobs
from hyperquant.serve import server as servers

WEIGHT_ONLY = ("recipe.scheme=uint4_wo_32", "recipe.kv_cache=null")


def logits_of(result):
    return partial(first_logits, exporter_of(result).whole_model(Path(result.model_path)))


@torch.no_grad()
def first_logits(model, sample):
    return model(torch.tensor([sample])).logits[0]


@pytest.mark.slow
def test_only_the_export_passes_and_a_failure_leaves_the_run_as_good_as_it_was(quantized, model, cli):
    result = quantized("llama", *WEIGHT_ONLY)
    shutil.copytree(result.run_folder, "run")
    of_export = logits_of(result)
    whole_source = reloaded_source(model()).whole(exporter_of(result).context.devices)
    held = {
        "the source": ("source", partial(first_logits, whole_source)),
        "a worse export": ("other", logits_of(quantized("llama", recipe="mxfp4"))),
        "a broken kernel": ("other", lambda sample: of_export(sample) * 1.5),
        "one that gives NaN": ("other", lambda sample: of_export(sample) * torch.nan),
        "the export": ("export", of_export),
    }
    for name, (verdict, logits) in held.items():
        with serving(logits=logits) as server:
            done = cli("evaluate", "run", f"export_url={server.url}")
        assert (done.code, result_in("run")["server"]["holds"]) == (0 if verdict == "export" else 4, verdict), name
        assert result_in("run")["status"] == "done"
        assert "server" not in Path("run/model/README.md").read_text().partition("## Results")[2].split("\n")[2]
        assert server.url not in Path("run/result.json").read_text()
    assert cli("evaluate", "run").code == 0
    assert "server" not in result_in("run")


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("of_activations", [0.1, 1, 1.5])
def test_a_more_faithful_model_fails_even_where_the_noise_is_as_large_as_the_error(seed, of_activations):
    draw = partial(torch.randn, 3000, generator=torch.Generator().manual_seed(seed))
    source, of_weights = draw() - 5, 0.1 * draw()
    export, twin, same = (source + of_weights + 0.1 * of_activations * draw() for _ in range(3))
    assert judge_logprobs(same, source, export, twin).holds == "export"
    if of_activations >= 1:
        assert judge_logprobs(source + of_weights, source, export, twin).holds == "other"
    assert judge_logprobs(source + 0.005 * draw(), source, export, twin).holds == "source"
    assert judge_logprobs(source + 0.07 * draw(), source, export, twin).holds == "other"


@pytest.mark.parametrize("ask", [partial(servers.generate, most_tokens=4), servers.prompt_logprobs])
def test_a_busy_server_is_asked_three_times_and_no_more(ask, monkeypatch):
    monkeypatch.setattr(servers._completion.retry, "sleep", lambda _seconds: None)
    with serving(write=lambda *_: "yes") as server:
        described = servers.describe_server(server.url)
        server.busy_for = 2
        assert ask(described, [1, 2])
        server.busy_for = 5
        with pytest.raises(RunError, match="503"):
            ask(described, [1, 2])
        assert server.busy_for == 2


def test_a_server_that_takes_too_long_is_given_up_at_once(monkeypatch):
    monkeypatch.setattr(servers, "_SECONDS_TO_ANSWER", 0.05)
    asked = []

    def write(*_):
        asked.append(1)
        with server.lock:
            return ""

    with serving(write=write) as server, server.lock:
        server.handle_error = lambda *_: None
        with pytest.raises(RunError, match="timed out"):
            servers.generate(servers.describe_server(server.url), [1], 4)
    assert len(asked) <= 1
