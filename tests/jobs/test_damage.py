"""A cache or unfinished work that is damaged, full or gone costs time, and changes no result."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import bytes_in

from hyperquant.core import cache
from hyperquant.formats import shards


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero_a_page(path):
    data = bytearray(path.read_bytes())
    middle = slice(len(data) // 2, len(data) // 2 + 4096)
    data[middle] = bytes(len(data[middle]))
    path.write_bytes(data)


def outcome(folder):
    return bytes_in(f"{folder}/model"), json.loads(Path(folder, "result.json").read_text())["fidelity"]


@pytest.fixture
def job(model, tmp_path, monkeypatch):
    """Its text is sampled, so that it uses every kind of entry that a plain job has."""
    monkeypatch.setenv("HYPERQUANT_CACHE", str(tmp_path / "cache"))
    sizes = [
        f"recipe.{purpose}.{key}" for purpose in ("calibration", "evaluation") for key in ("samples=4", "seq_len=12")
    ]
    texts = ["recipe.calibration.dataset=self", "recipe.evaluation.text=self"]
    return ["recipe=fp8", "gpu=mi355x", f"model={model()}", *sizes, *texts]


@pytest.mark.parametrize("damage", [truncate, zero_a_page, lambda path: path.write_bytes(b"")])
def test_a_damaged_entry_is_made_again_and_then_holds(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("HYPERQUANT_CACHE", str(tmp_path))
    assert cache.cached("numbers", "key", lambda: [1] * 9000) == [1] * 9000
    damage(tmp_path / "numbers" / cache.digest("key"))
    assert cache.recall("numbers", "key") is None
    assert cache.cached("numbers", "key", lambda: [2]) == [2]
    assert cache.cached("numbers", "key", lambda: [3]) == [2]


def test_a_cache_that_is_deleted_or_cannot_be_written_still_gives_the_value(tmp_path, monkeypatch):
    monkeypatch.setenv("HYPERQUANT_CACHE", str(tmp_path / "cache"))
    assert cache.cached("numbers", 1, lambda: shutil.rmtree(tmp_path / "cache") or 5) == 5
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").write_text("A file, under which nothing can be made.")
    assert cache.cached("numbers", 1, lambda: 6) == 6
    cache.store("numbers", 1, 7)
    assert cache.recall("numbers", 1) is None


@pytest.mark.slow
def test_a_job_gives_the_same_result_whatever_happens_to_its_cache(job, cli, monkeypatch):
    assert cli(*job, "output_dir=first").code == 0
    entries = [path for path in Path("cache").glob("*/*") if not path.suffix]
    assert {"text", "ranges", "hidden", "checksums", "zeros"} <= {path.parent.name for path in entries}
    for path in entries:
        zero_a_page(path)
    assert cli(*job, "output_dir=damaged").code == 0

    def fill_the_disk(_path, _data):
        raise OSError(28, "No space left on device")

    shutil.rmtree("cache")
    monkeypatch.setattr(cache, "write_checked", fill_the_disk)
    assert cli(*job, "output_dir=full").code == 0
    assert outcome("first") == outcome("damaged") == outcome("full")


@pytest.mark.slow
@pytest.mark.parametrize("damage", [truncate, zero_a_page])
@pytest.mark.long
def test_damaged_unfinished_work_is_done_again(damage, job, cli, monkeypatch):
    def press_ctrl_c(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(shards, "_write_index", press_ctrl_c)
        assert cli(*job, "output_dir=stopped").code == 130
    assert cli(*job, "output_dir=unbroken").code == 0
    [notes] = Path("stopped/.unfinished").glob("*.notes")
    for number, file in enumerate([notes.name, "state.json", "model/model-00001-of-00003.safetensors"]):
        shutil.copytree("stopped", f"run{number}")
        damage(Path(f"run{number}/.unfinished", file))
        done = cli(*job, f"output_dir=run{number}")
        assert (done.code, "Going on" in done.err) == (0, False), done.err
        assert outcome(f"run{number}") == outcome("unbroken")
