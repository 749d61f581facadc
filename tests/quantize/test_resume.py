"""A stopped job goes on from its last finished block; jobs share their calibration."""

import errno
import os
import shutil
import weakref
from pathlib import Path

import pytest
import tiny
from helpers import bytes_in, edit_tensors
from plans import plan_of
from tiny_families import save_family

from hyperquant.formats import shard_writer, shards
from hyperquant.formats.one_pass import OnePass
from hyperquant.jobs.preview import needs_of
from hyperquant.quantize.executor import Executor
from hyperquant.runtime.stream import Stream

pytestmark = pytest.mark.slow
RESUMED = "Going on from an earlier run"


@pytest.fixture
def job(model, text, tmp_path, monkeypatch):
    monkeypatch.setenv("HYPERQUANT_CACHE", str(tmp_path / "cache"))
    shutil.copytree(model("granitemoe", num_hidden_layers=3), "source")
    return ["recipe=fp8", "gpu=mi355x", "model=source", *text, "recipe.evaluation.text=null"]


@pytest.fixture
def interrupted(cli, monkeypatch):
    """Runs a job with Ctrl-C pressed just before the n-th call of a method."""

    def run(words, owner=OnePass, method="_save", call=3):
        real, calls = getattr(owner, method), iter(range(1, 99))

        def press(*args, **kwargs):
            if next(calls) == call:
                raise KeyboardInterrupt
            return real(*args, **kwargs)

        with monkeypatch.context() as patch:
            patch.setattr(owner, method, press)
            assert cli(*words).code == 130

    return run


@pytest.mark.parametrize(
    "algorithm", ["null", "[rotation,gptq]", "two_sided", pytest.param("[awq,gptaq]", marks=pytest.mark.long)]
)
def test_it_ends_with_the_same_bytes_wherever_it_was_stopped(algorithm, job, cli, interrupted):
    words = [*job, f"recipe.algorithm={algorithm}"]
    assert RESUMED not in cli(*words, "output_dir=unbroken").err
    for owner, method, call in [(shard_writer, "_write_shard", 2), (OnePass, "_save", 3), (shards, "_write_index", 1)]:
        shutil.rmtree("cache", ignore_errors=True)
        run = Path(f"stopped in {method}")
        interrupted([*words, f"output_dir={run}"], owner, method, call)
        assert not (run / "model").exists()
        assert RESUMED in cli(*words, f"output_dir={run}").err
        assert bytes_in(run / "model") == bytes_in("unbroken/model"), method
        assert not (run / ".unfinished").exists()


@pytest.mark.slow
def test_blocks_that_share_earlier_keys_and_values_get_them_after_a_stop(job, cli, interrupted):
    shutil.rmtree("source")
    save_family(Path("source"), "gemma4")
    interrupted([*job, "output_dir=run"])
    assert RESUMED in cli(*job, "output_dir=run").err
    shutil.rmtree("cache", ignore_errors=True)
    cli(*job, "output_dir=unbroken")
    assert bytes_in("run/model") == bytes_in("unbroken/model")


@pytest.mark.parametrize(("code", "is_kept"), [(errno.EACCES, True), (errno.EIO, True), (errno.ENOSPC, False)])
def test_only_a_full_disk_costs_the_finished_blocks(code, is_kept, job, cli, monkeypatch):
    def fail(*_):
        raise OSError(code, os.strerror(code), "/mnt/disk1/run")

    with monkeypatch.context() as patch:
        patch.setattr(shards, "_write_index", fail)
        assert cli(*job, "output_dir=run").code == 3
    assert (RESUMED in cli(*job, "output_dir=run").err) == is_kept


def test_with_no_output_dir_it_finds_the_stopped_run(job, cli, interrupted):
    interrupted(job)
    assert RESUMED not in cli(*job, "recipe=ptpc_fp8").err
    assert "finished 2 of 3 blocks" in cli(*job).err
    assert not list(Path("outputs").glob("*/.unfinished"))


@pytest.mark.parametrize("change", ["recipe.min_kv_scale=0.5", "recipe.calibration.samples=3", "weights", "text"])
def test_it_never_goes_on_from_other_work(change, job, cli, interrupted):
    Path("text.txt").write_text(" ".join(tiny.sentences(9)))
    words = [*job, "recipe.calibration.dataset=text.txt", "output_dir=run"]
    interrupted(words)
    if change == "weights":
        edit_tensors("source", lambda tensors: tensors["model.layers.0.self_attn.q_proj.weight"].mul_(2))
    elif change == "text":
        Path("text.txt").write_text(" ".join(tiny.sentences(9, seed=1)))
    else:
        words.append(change)
    done = cli(*words)
    assert (done.code, RESUMED in done.err) == (0, False)


def test_another_scheme_takes_the_ranges_from_the_cache_and_gets_the_same_bytes(job, cli, interrupted, monkeypatch):
    cli(*job, "output_dir=first")
    with monkeypatch.context() as patch:
        patch.delattr(Stream, "_replay")
        assert cli(*job, "recipe=mxfp4_fp8", "allow_emulated=true", "output_dir=shared").code == 0
    interrupted([*job, "recipe=mxfp4_fp8", "allow_emulated=true", "output_dir=alone"])
    shutil.rmtree("cache")
    assert RESUMED not in cli(*job, "recipe=mxfp4_fp8", "allow_emulated=true", "output_dir=alone").err
    assert bytes_in("shared/model") == bytes_in("alone/model")


def test_a_finished_block_is_freed_before_the_next_is_quantized(job, cli, monkeypatch):
    quantize = Executor.quantize
    finished = []
    still_held = []

    def watched(executor, piece, source):
        still_held.extend(tensor for tensor in finished if tensor() is not None)
        finished.extend(weakref.ref(source[layer.tensor]) for layer in piece.layers if layer.role == "experts")
        return quantize(executor, piece, source)

    monkeypatch.setattr(Executor, "quantize", watched)
    assert cli(*job).code == 0
    assert (len(finished) > 3, still_held) == (True, [])


def test_finished_blocks_count_towards_the_disk_that_it_needs(job, cli, interrupted, monkeypatch):
    words = [*job, "output_dir=run"]
    needed = needs_of(plan_of("source", *words)).disk_bytes
    interrupted(words)
    usage = shutil.disk_usage(".")._replace(free=needed - sum(map(len, bytes_in("run").values())) // 2)
    monkeypatch.setattr(shutil, "disk_usage", lambda _folder: usage)
    assert "of disk" in cli(*job, "output_dir=fresh").err
    done = cli(*words)
    assert (done.code, RESUMED in done.err) == (0, True), done.err
