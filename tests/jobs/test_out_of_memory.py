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
