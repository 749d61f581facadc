"""Text that the model writes itself, and data sets."""

import json
import os
from pathlib import Path

import pytest
from helpers import command

from hyperquant import RequestError
from hyperquant.config.schema import Calibration
from hyperquant.text.sources import TextSource


def test_self_text_is_seeded_cached_and_differs_by_purpose(quantized, model):
    source = model("granitemoehybrid", seed=7)
    words = ["recipe.calibration.dataset=self", "recipe.evaluation.text=SELF"]
    words += [f"recipe.{part}.seq_len=40" for part in ("calibration", "evaluation")]
    first = quantized(source, *words)
    again = quantized(source, *words, "recipe.description=again")
    reseeded = quantized(source, *words, "recipe.calibration.seed=1")
    assert {"Sampling calibration text", "Sampling evaluation text"} <= first.seconds.keys()
    assert not any("Sampling" in stage for stage in again.seconds)
    assert (first.calibration.tokens, first.warnings) == (320, ())
    assert again.fidelity == first.fidelity != reseeded.fidelity


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pileval", "someone/corpus"])
def test_a_data_set_out_of_reach_names_the_two_ways_out(name, model):
    words = ["recipe=fp8", "gpu=mi300x", f"model={model()}", f"recipe.calibration.dataset={name}"]
    done = command(*words, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert done.returncode == 2
    assert "local file" in done.stderr
    assert "recipe.calibration.dataset=general" in done.stderr
    assert not Path("outputs").exists()


@pytest.mark.slow
def test_a_data_set_is_streamed_by_split(tmp_path):
    from hyperquant.text.hub import stream_rows

    # `datasets` reads a folder exactly as it reads a repository on the hub.
    Path("corpus").mkdir()
    for split in ("train", "test"):
        Path(f"corpus/{split}.jsonl").write_text(json.dumps({"text": split}))

    def rows(purpose, **choice):
        return list(stream_rows(TextSource(purpose, str(tmp_path / "corpus"), Calibration(**choice)), None))

    assert (rows("calibration"), rows("evaluation")) == ([{"text": "train"}], [{"text": "test"}])
    with pytest.raises(RequestError, match="Choose from train, test"):
        rows("calibration", split="dev")
