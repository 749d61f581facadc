"""A finished run is measured again only against the source that it was made from."""

import shutil
from pathlib import Path

import pytest
from helpers import bytes_in, edit_json

pytestmark = pytest.mark.slow


@pytest.fixture
def run(model, text, cli):
    shutil.copytree(model(), "source")
    assert cli("recipe=ptpc_fp8", "gpu=mi355x", "model=source", *text, "output_dir=run").code == 0


def forget_checksums():
    edit_json(Path("run/result.json"), lambda result: [result.pop(f"{of}_checksums") for of in ("source", "export")])


@pytest.mark.parametrize("is_format_1", [False, True])
def test_replaced_weights_are_refused_and_the_moved_source_is_taken(is_format_1, run, model, cli):
    if is_format_1:
        forget_checksums()
    shutil.copytree("source", "moved")
    shutil.copy(model(seed=1) / "model.safetensors", "source")
    result = Path("run/result.json").read_bytes()
    done = cli("evaluate", "run")
    assert (done.code, "recipe.model=" in done.err) == (2, True), done.err
    assert Path("run/result.json").read_bytes() == result
    Path("moved/README.md").write_text("A card changes nothing that is measured.")
    assert cli("evaluate", "run", "recipe.model=moved").code == 0


@pytest.mark.parametrize("file", ["source/config.json", "source/tokenizer_config.json"])
def test_any_file_that_changes_the_answers_is_named(file, run, cli):
    edit_json(Path(file), lambda config: config.update(rms_norm_eps=0.1))
    before = bytes_in("run")
    done = cli("evaluate", "run")
    assert (done.code, f"{Path(file).name} changed" in done.err) == (2, True), done.err
    assert bytes_in("run") == before


def test_an_export_that_was_changed_is_measured_and_no_longer_called_verified(run, cli):
    assert "Verified" in cli("evaluate", "run").out
    edit_json(Path("run/model/config.json"), lambda config: config.update(max_position_embeddings=400))
    done = cli("evaluate", "run")
    assert (done.code, "Not verified: config.json changed" in done.out) == (0, True)
