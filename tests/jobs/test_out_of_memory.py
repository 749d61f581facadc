"""A job that runs out of memory."""

from pathlib import Path

import pytest
import torch
from helpers import bytes_in

from hyperquant.runtime.stream import Stream


@pytest.mark.slow
@pytest.mark.parametrize("most", [2, 0])
def test_the_batch_is_halved_when_memory_runs_out(most, cli, model, text, monkeypatch):
    monkeypatch.setenv("HYPERQUANT_CACHE", "cache")
    advance = Stream.advance

    def advance_in_little_memory(stream, block):
        if any(len(batch) > most for batch in stream._batches):
            torch.empty(2**60, dtype=torch.uint8)
        advance(stream, block)

    words = ["recipe=fp8", "gpu=mi300x", f"model={model()}", *text, "recipe.calibration.seq_len=10"]
    with monkeypatch.context() as patch:
        patch.setattr(Stream, "advance", advance_in_little_memory)
        done = cli(*words, "output_dir=run")
    assert "goes on with batches of 4" in done.err
    if most:
        assert done.code == 0
        assert "batch_size: 2" in Path("run/recipe.yaml").read_text()
        cli("recipe=run/recipe.yaml", "gpu=mi300x", "output_dir=again")
        assert bytes_in("again/model") == bytes_in("run/model")
    else:
        assert done.code == 3
        assert "recipe.calibration.seq_len" in done.err
        assert "activations do not fit" in cli("doctor", "run").out


@pytest.mark.slow
def test_a_halved_batch_goes_on_from_the_finished_blocks(cli, model, text, monkeypatch):
    monkeypatch.setenv("HYPERQUANT_CACHE", "cache")
    advance, blocks_run = Stream.advance, []

    def advance_in_little_memory(stream, block):
        if block == 2 and any(len(batch) > 4 for batch in stream._batches):
            torch.empty(2**60, dtype=torch.uint8)
        blocks_run.append(block)
        advance(stream, block)

    monkeypatch.setattr(Stream, "advance", advance_in_little_memory)
    words = ["recipe=fp8", "gpu=mi300x", f"model={model(num_hidden_layers=3)}", *text, "recipe.calibration.seq_len=10"]
    done = cli(*words, "recipe.evaluation.text=null", "output_dir=run")
    assert (done.code, "goes on with batches of 4" in done.err, blocks_run) == (0, True, sorted(blocks_run))
    cli("recipe=run/recipe.yaml", "gpu=mi300x", "output_dir=again")
    assert bytes_in("again/model") == bytes_in("run/model")


@pytest.mark.slow
def test_memory_that_runs_out_in_the_evaluation_gets_advice_on_that(cli, model, text, monkeypatch):
    monkeypatch.setattr(Stream, "advance", lambda stream, _block: torch.empty(2**50 * len(stream.outputs)))
    monkeypatch.setenv("HYPERQUANT_CACHE", "cache")
    done = cli("recipe=ptpc_fp8", "gpu=mi300x", f"model={model()}", *text, "output_dir=run")
    for shown in (done.err, cli("doctor", "run").out):
        assert ("recipe.evaluation.seq_len" in shown, "recipe.calibration" in shown) == (True, False)
