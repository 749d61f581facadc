"""Models from the hub: found again without it, and each of its faults reported as what it is."""

import errno
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from helpers import bytes_in, command
from local_hub import EXPECTED, serving
from safetensors.numpy import save

from hyperquant.core.errors import RequestError, RunError
from hyperquant.model.locate import folder_with_tokenizer, open_model, with_weights

MODEL = "example/tiny"
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


def files(version=1):
    """A repository in two shards, with the same weights in another format too."""
    index = {"weight_map": {"first": SHARDS[0], "second": SHARDS[1]}}
    return {
        "config.json": json.dumps({"model_type": "llama", "version": version}).encode(),
        "tokenizer.json": b'{"model": {}}',
        "LICENSE": b"Free for any use.",
        "model.safetensors.index.json": json.dumps(index).encode(),
        SHARDS[0]: save({"first": np.full((4, 8), version, np.float16)}),
        SHARDS[1]: save({"second": np.full((8, 2), version, np.float32)}),
        "pytorch_model.bin": b"not wanted",
    }


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as hub:
        hub.commit = hub.publish(MODEL, files())
        yield hub


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def download(revision=None):
    checkpoint = with_weights(open_model(MODEL, revision))
    # Offline, the names of the files that were never needed are not known.
    return replace(checkpoint, files=(*checkpoint.defining_files, *checkpoint.auxiliary_files))


def assert_reported(error, fault):
    (problem,) = error.value.problems
    cause, next_step = EXPECTED[fault]
    assert MODEL in problem.message
    assert cause in problem.message
    assert next_step in problem.fix


def test_only_the_safetensors_are_downloaded(hub):
    wanted = files()
    del wanted["pytorch_model.bin"]
    assert bytes_in(download().folder) == wanted


def test_an_old_index_beside_a_single_file_is_left_on_the_hub(hub):
    hub.publish(MODEL, files() | {"model.safetensors": save({"only": np.ones(2, np.float16)})})
    assert list(download().tensors) == ["only"]


@pytest.mark.parametrize("our_cache", ["kept", "deleted"])
@pytest.mark.parametrize("revision", [None, "main", "commit"])
def test_a_model_that_we_downloaded_is_found_offline(hub, go_offline, revision, our_cache, caplog):
    online = download()
    if our_cache == "deleted":
        shutil.rmtree("ours")
    go_offline()
    assert download(hub.commit if revision == "commit" else revision) == online
    assert not caplog.messages


@pytest.mark.parametrize("fault", ["429", "503", "timeout", "cut", "portal", "closed"])
def test_the_cache_stands_in_for_a_hub_that_cannot_answer_and_says_so(hub, fault, caplog):
    online = download()
    hub.fail(fault)
    if fault == "closed":
        hub.close()
    assert download() == online
    assert f"read from the cache, at commit {hub.commit}" in caplog.text


def test_a_commit_that_was_downloaded_needs_no_hub(hub):
    online = download()
    hub.fail("no revision")
    assert download(hub.commit) == online


def test_the_cache_does_not_hide_a_refusal(hub):
    download()
    hub.fail("private")
    with pytest.raises(RequestError, match="private"):
        download()


def test_offline_a_branch_is_its_last_download(hub, go_offline):
    huggingface_hub.hf_hub_download(MODEL, "config.json")
    download()
    hub.publish(MODEL, files(2))
    download()
    hub.publish(MODEL, files(3), branch="other")
    download("other")
    hub.publish(MODEL, files(4))
    open_model(MODEL)
    go_offline()
    assert download().config["version"] == 2
    assert download("other").config["version"] == 3


def test_what_another_program_downloaded_is_found_offline_without_the_licence(hub, go_offline):
    open_model(MODEL)
    for file in files().keys() - {"LICENSE"}:
        huggingface_hub.hf_hub_download(MODEL, file)
    go_offline()
    assert download().revision == hub.commit


@pytest.mark.parametrize("downloader", ["hyperquant", "another program"])
def test_offline_another_branch_is_not_taken_for_main(hub, go_offline, downloader):
    commit = hub.publish(MODEL, files(2), branch="other")
    if downloader == "hyperquant":
        download("other")
    else:
        huggingface_hub.snapshot_download(MODEL, revision="other")
    go_offline()
    with pytest.raises(RequestError, match=f"known to be main.*recipe.revision.*{commit}"):
        download()


def test_offline_two_commits_of_unknown_branch_are_both_named(hub, go_offline):
    commits = sorted([hub.commit, hub.publish(MODEL, files(2))])
    for commit in commits:
        download(commit)
    go_offline()
    with pytest.raises(RequestError, match=", ".join(commits)):
        download()


def test_offline_an_older_commit_is_offered_but_not_taken_for_main(hub, go_offline):
    download(hub.commit)
    hub.publish(MODEL, files(2))
    open_model(MODEL)
    go_offline()
    with pytest.raises(RequestError, match=f"cache lacks.*recipe.revision.*{hub.commit}"):
        download()


def test_headers_that_were_read_once_serve_offline_until_weights_are_needed(hub, go_offline):
    online = open_model(MODEL)
    tokenizer_folder = folder_with_tokenizer(online)
    go_offline()
    assert open_model(MODEL) == online
    assert folder_with_tokenizer(online) == tokenizer_folder
    with pytest.raises(RequestError, match=f"cache lacks {SHARDS[0]}, {SHARDS[1]} of {MODEL}.*Unset HF_HUB_OFFLINE"):
        download()


def test_offline_missing_weights_are_told_from_a_missing_model(hub, go_offline):
    (download().folder / SHARDS[1]).unlink()
    shutil.rmtree("ours")
    go_offline()
    with pytest.raises(RequestError, match=f"weights of {MODEL} are missing from the cache.*offline mode is on"):
        open_model(MODEL)
    with pytest.raises(RequestError, match=r"not a folder here or in the cache.*offline mode is on"):
        open_model("example/other")


@pytest.mark.parametrize("fault", EXPECTED)
@pytest.mark.parametrize("path", ["/api/", "config.json", "index.json", SHARDS[1]])
@pytest.mark.slow
def test_a_fault_at_planning_is_reported_as_what_it_is(hub, fault, path):
    hub.fail(fault, path)
    with pytest.raises(RequestError) as error:
        open_model(MODEL)
    assert_reported(error, fault)


@pytest.mark.parametrize("fault", EXPECTED)
@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize(("file", "get"), [(SHARDS[1], with_weights), ("tokenizer.json", folder_with_tokenizer)])
@pytest.mark.slow
def test_a_fault_in_a_download_is_reported_as_what_it_is(hub, fault, method, file, get):
    checkpoint = open_model(MODEL)
    hub.fail(fault, file, method)
    with pytest.raises(RunError, match=f"lacks .*{file}.* of") as error:
        get(checkpoint)
    assert_reported(error, fault)


def test_after_a_cut_only_the_missing_file_is_downloaded(hub):
    checkpoint = open_model(MODEL)
    hub.fail("cut", SHARDS[1], "GET")
    with pytest.raises(RunError):
        with_weights(checkpoint)
    hub.fault = None
    hub.requests.clear()
    assert with_weights(checkpoint).path(SHARDS[1]).read_bytes() == files()[SHARDS[1]]
    assert {Path(path).name for _, path in hub.requests} == {SHARDS[1]}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda hub: hub.close(), "out of reach.*Check the network"),
        (lambda hub: hub.fail("portal"), "did not come from the hub.*Check the network"),
        (lambda hub: hub.fail("portal", "config.json"), "did not come from the hub"),
        (lambda hub: hub.fail("no revision"), "has no revision"),
        (lambda hub: hub.fail("no file", SHARDS[1]), f"lacks its file {SHARDS[1]}"),
        (lambda hub: hub.publish(MODEL, files() | {SHARDS[1]: b"\xff" * 64}), "damaged on the hub"),
        (
            lambda hub: hub.publish(MODEL, files() | {"model.safetensors.index.json": b"{"}),
            "index.json: It cannot be read",
        ),
    ],
)
def test_other_reasons_why_a_model_cannot_be_planned(hub, change, expected):
    change(hub)
    with pytest.raises(RequestError, match=expected):
        open_model(MODEL)


def test_a_hub_that_goes_away_before_the_download_is_out_of_reach(hub):
    checkpoint = open_model(MODEL)
    hub.close()
    with pytest.raises(RunError, match=r"cache lacks.*out of reach"):
        with_weights(checkpoint)


def test_a_fault_of_the_disk_is_not_blamed_on_the_hub(hub):
    checkpoint = open_model(MODEL)
    shutil.rmtree("hub")
    Path("hub").touch()
    with pytest.raises(OSError, match=os.strerror(errno.ENOTDIR)):
        with_weights(checkpoint)


@pytest.mark.slow
def test_a_job_goes_from_a_busy_hub_to_no_hub(hub, go_offline, model, text, cli):
    commit = hub.publish(MODEL, bytes_in(model()))
    job = ["recipe=fp8", "gpu=mi300x", f"model={MODEL}", *text]
    variables = os.environ | {"HF_ENDPOINT": hub.url, "HF_HOME": str(Path.cwd()), "HF_HUB_DISABLE_TELEMETRY": "1"}
    variables |= {"HF_HUB_CACHE": str(Path("hub").absolute()), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
    online_plan = command("plan", *job, "--json", env=variables)
    offline_plan = command("plan", *job, "--json", env=variables | {"HF_HUB_OFFLINE": "1"})
    assert (online_plan.returncode, offline_plan.returncode) == (0, 0)
    assert offline_plan.stdout == online_plan.stdout

    hub.fail("429", "tokenizer.json")
    busy = cli(*job, "output_dir=online")
    assert busy.code == 3
    assert "429" in busy.err
    hub.fault = None
    assert cli(*job, "output_dir=online").code == 0
    go_offline()
    assert cli(*job, "output_dir=offline").code == 0
    assert json.loads(Path("offline/result.json").read_text())["revision"] == commit
