"""Data sets from the hub: streamed from it, and each of its faults reported as what it is."""

import io
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from datasets.utils import file_utils
from huggingface_hub import HfFileSystem, constants
from local_hub import EXPECTED, clock_without_sleep, serving

from hyperquant.config.schema import Calibration
from hyperquant.core.errors import RequestError
from hyperquant.text.hub import stream_rows
from hyperquant.text.sources import TextSource

NAME = "example/corpus"
ROWS = [{"text": f"Row {number}."} for number in range(4)]


def files(suffix):
    content = "\n".join(json.dumps(row) for row in ROWS).encode()
    if suffix == "parquet":
        buffer = io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), buffer)
        content = buffer.getvalue()
    return {"README.md": b"A corpus.", f"train.{suffix}": content}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as hub:
        settings = {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_OFFLINE": False,
            "HF_DATASETS_CACHE": tmp_path / "datasets",
            "STREAMING_READ_MAX_RETRIES": 1,
            "STREAMING_OPEN_MAX_RETRIES": 1,
            # With these two, the library would also contact other hosts.
            "HF_UPDATE_DOWNLOAD_COUNTS": False,
            "USE_PARQUET_EXPORT": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(datasets.config, name, value)
        monkeypatch.setattr(file_utils, "time", clock_without_sleep())
        HfFileSystem.clear_instance_cache()
        hub.publish(NAME, files("jsonl"))
        yield hub


def read():
    return list(stream_rows(TextSource("calibration", NAME, Calibration()), None))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_rows_are_streamed_from_the_hub(hub, suffix):
    hub.publish(NAME, files(suffix))
    assert read() == ROWS


@pytest.mark.parametrize("fault", EXPECTED)
@pytest.mark.parametrize(("path", "suffix"), [("", "jsonl"), ("train.", "jsonl"), ("train.", "parquet")])
@pytest.mark.slow
def test_a_fault_is_reported_as_what_it_is(hub, fault, path, suffix):
    hub.publish(NAME, files(suffix))
    hub.fail(fault, path)
    with pytest.raises(RequestError) as error:
        read()
    (problem,) = error.value.problems
    cause, next_step = EXPECTED[fault]
    assert cause in problem.message
    assert next_step in problem.fix
    assert "recipe.calibration.dataset=general" in problem.fix


@pytest.mark.parametrize("fault", ["429", "503"])
def test_a_fault_while_files_are_listed_is_not_an_empty_data_set(hub, fault):
    hub.fail(fault, "/api/")
    with pytest.raises(RequestError, match=f"HTTP {fault}"):
        read()


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    with pytest.raises(RequestError, match="offline mode is on"):
        read()


def test_a_closed_port_is_out_of_reach(hub):
    hub.close()
    with pytest.raises(RequestError, match="out of reach"):
        read()


def test_a_damaged_file_is_not_blamed_on_the_hub(hub):
    hub.publish(NAME, {"train.parquet": b"This is not Parquet."})
    with pytest.raises(RequestError, match=r"cannot be read: .*Parquet"):
        read()
