"""A job reads its source once, writes its export once and reads that back once, in pieces of bounded size."""

import shutil
import threading
import time
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import pytest
import tiny
import torch
from helpers import bytes_in, edit_tensors, result_in, tensors_in
from hypothesis import given
from hypothesis import strategies as st
from quantized_sources import save_release
from safetensors.torch import save
from stand_in_device import stand_in_gpus
from tiny_families import save_family

from hyperquant.core import cache, files, store
from hyperquant.formats import shard_writer, shards
from hyperquant.model import pieces
from hyperquant.model.folder import read_folder
from hyperquant.planning import evaluation
from hyperquant.quantize.executor import Executor
from hyperquant.runtime import reader
from hyperquant.runtime.reload import Prediction
from hyperquant.runtime.replay import Replayed

BARE = "recipe.evaluation.text=null"


@pytest.fixture
def job(text, tmp_path, monkeypatch):
    """The words of a job on ./source, with a cold cache, on a model that counts as large."""
    monkeypatch.setenv("HYPERQUANT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(evaluation, "_PARAMETERS_TRACED_AT_NO_COST", 0)
    return ["gpu=mi355x", "model=source", "allow_emulated=true", *text]


@pytest.fixture
def traffic(monkeypatch):
    """Counts, by folder, the reads of each tensor and the hashes and writes of each file."""
    counts = Counter()
    safe_open, checksum, write_shard = reader.safe_open, cache.checksum, shard_writer._write_shard

    class Counted:
        def __init__(self, path, **options):
            self.folder, self.opened = path.parent.name, safe_open(path, **options)

        def __enter__(self):
            return self

        def __exit__(self, *error):
            self.opened.__exit__(*error)

        def get_tensor(self, name):
            counts["read", self.folder, name] += 1
            return self.opened.get_tensor(name)

    def counting(action, function):
        def counted(path, *rest):
            counts[action, path.parent.name, path.name] += 1
            return function(path, *rest)

        return counted

    monkeypatch.setattr(reader, "safe_open", Counted)
    monkeypatch.setattr(cache, "checksum", counting("hashed", checksum))
    monkeypatch.setattr(shard_writer, "_write_shard", counting("written", write_shard))
    return lambda *kind: {key[2]: count for key, count in counts.items() if key[:2] == kind}


@pytest.fixture
def small_pieces(monkeypatch):
    return lambda: monkeypatch.setattr(pieces, "_SMALLEST_LIMIT", 20_000)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("llama", "recipe=fp8"),
        ("llama", "recipe=ptpc_fp8 recipe.export.format=compressed-tensors"),
        ("llama", f"recipe=int4_gptq {BARE}"),
        ("granitemoe", "recipe=mxfp4_moe"),
        ("granitemoe", f"recipe=mxfp4_moe {BARE}"),
    ],
)
def test_the_source_is_read_once_and_the_export_is_written_and_read_back_once(family, words, job, model, traffic, cli):
    shutil.copytree(model(family), "source")
    assert cli(*job, *words.split(), "output_dir=run").code == 0
    source, export = read_folder(Path("source")), read_folder(Path("run/model"))
    assert traffic("read", "source") == dict.fromkeys(source.tensors, 1)
    assert traffic("hashed", "source").items() >= dict.fromkeys(source.weight_files, 1).items()
    assert traffic("written", "model") == dict.fromkeys(export.weight_files, 1)
    assert traffic("hashed", "model").items() >= dict.fromkeys(export.weight_files, 1).items()
    assert [name for name in traffic("read", "model") if export.tensors[name].elements > 2] == []
    assert (result_in("run")["fidelity"]["kl"] is None) == (BARE in words)


@pytest.mark.slow
@pytest.mark.parametrize("words", ["recipe=fp8", "recipe=ptpc_fp8 recipe.algorithm=rotation", "recipe=int4_awq"])
def test_the_fidelity_from_the_pass_is_that_of_the_export_on_disk(words, job, model, cli):
    shutil.copytree(model(), "source")
    cli(*job, *words.split(), "output_dir=run")
    in_the_pass = result_in("run")["fidelity"]
    shutil.rmtree("cache")
    assert cli("evaluate", "run").code == 0
    assert result_in("run")["fidelity"] == in_the_pass


@pytest.mark.slow
def test_a_large_model_is_traced_by_the_command_that_its_report_names(job, model, cli):
    shutil.copytree(model(), "source")
    cli(*job, "recipe=fp8", "output_dir=run")
    assert not result_in("run")["losses"]["groups"]
    assert "hyperquant evaluate" in Path("run/report.html").read_text()
    cli("evaluate", "run")
    assert result_in("run")["losses"]["groups"]


@pytest.mark.slow
def test_a_failure_to_predict_in_the_pass_costs_neither_the_export_nor_the_figure(job, model, cli, monkeypatch):
    shutil.copytree(model(), "source")
    cli(*job, "recipe=fp8", "output_dir=sound")
    advance = Prediction.advance

    def only_from_the_disk(prediction, index, stored=None):
        if stored is not None and index == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        advance(prediction, index, stored)

    monkeypatch.setattr(Prediction, "advance", only_from_the_disk)
    assert "measured after the pass" in cli(*job, "recipe=fp8", "output_dir=run").err
    assert result_in("run")["fidelity"] == result_in("sound")["fidelity"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("qwen3_moe", "recipe=mxfp4_moe"),
        ("gpt_oss", "recipe=ptpc_fp8"),
        ("phi3", "recipe=fp8"),
        *(
            pytest.param(family, words, marks=pytest.mark.long)
            for family in ("deepseek_v3", "llama4", "qwen3_next", "gemma4")
            for words in ("recipe=ptpc_fp8", "recipe=fp8 recipe.export.format=compressed-tensors recipe.kv_cache=null")
        ),
    ],
)
def test_small_pieces_give_the_same_tensors_with_and_without_evidence(family, words, job, small_pieces, cli):
    save_family(Path("source"), family)
    words = [*job, *words.split()]
    assert cli(*words, "output_dir=blocks").code == 0
    small_pieces()
    assert cli(*words, "output_dir=pieces").code == 0
    assert cli(*words, BARE, "output_dir=bare").code == 0
    assert len(read_folder(Path("pieces/model")).weight_files) > len(read_folder(Path("blocks/model")).weight_files)
    assert save(tensors_in("pieces/model")) == save(tensors_in("blocks/model"))
    assert result_in("bare")["export_checksums"] == result_in("pieces")["export_checksums"]
    assert result_in("pieces")["fidelity"] == result_in("blocks")["fidelity"]
    assert result_in("bare")["layer_errors"] == result_in("blocks")["layer_errors"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "gpt_oss"])
def test_a_job_with_no_forward_pass_never_takes_a_whole_block(family, job, small_pieces, cli, monkeypatch):
    save_family(Path("source"), family)
    small_pieces()
    quantize, sizes = Executor.quantize, []

    def measured(executor, piece, source):
        if piece.block is not None:
            sizes.append(sum(value.nbytes for value in source.values()))
        return quantize(executor, piece, source)

    monkeypatch.setattr(Executor, "quantize", measured)
    assert cli(*job, "recipe=mxfp4_moe", BARE).code == 0
    assert max(sizes) < sum(sizes) / 2 / 3


@pytest.mark.slow
@pytest.mark.parametrize("on_a_gpu", [False, True])
@pytest.mark.parametrize(("family", "storage"), [("gpt_oss", "gpt_oss"), ("qwen3_vl_moe", "block_fp8")])
def test_a_quantized_stack_of_experts_is_decoded_in_parts(family, storage, on_a_gpu, job, small_pieces, cli):
    release, expansion = save_release(save_family(Path("original"), family), Path(), storage)
    words = [*job, "recipe=ptpc_fp8", BARE]
    assert cli(*words, f"model={expansion}", "output_dir=whole").code == 0
    small_pieces()
    with stand_in_gpus() if on_a_gpu else nullcontext():
        assert cli(*words, f"model={release}", "output_dir=parts").code == 0
    assert save(tensors_in("parts/model")) == save(tensors_in("whole/model"))


@pytest.mark.slow
@pytest.mark.parametrize("when", ["as it is written", "afterwards"])
def test_a_shard_that_the_disk_holds_otherwise_fails_the_job(when, job, model, cli, monkeypatch):
    def flip_a_bit(path):
        data = bytearray(path.read_bytes())
        data[-1] ^= 1
        path.write_bytes(data)

    shutil.copytree(model(), "source")
    if when == "as it is written":
        monkeypatch.setattr(files, "_flush", lambda path: path.suffix == ".safetensors" and flip_a_bit(path))
    else:
        monkeypatch.setattr(shards, "remove_hidden_files", lambda draft: flip_a_bit(min(draft.glob("*.safetensors"))))
    done = cli(*job, "recipe=ptpc_fp8", BARE, "output_dir=run")
    assert (done.code, "The disk holds other bytes" in done.err, Path("run/model").exists()) == (3, True, False)


@pytest.mark.slow
@pytest.mark.parametrize("words", ["recipe=ptpc_fp8", f"recipe=ptpc_fp8 {BARE}", "recipe=int4_tuned"])
def test_a_nan_in_the_last_block_is_refused_by_name(words, job, model, cli):
    name = "model.layers.1.mlp.up_proj.weight"
    edit_tensors(shutil.copytree(model(), "source"), lambda tensors: tensors[name][3, 5].fill_(torch.nan))
    done = cli(*job, *words.split(), "output_dir=run")
    assert (done.code, name in done.err, Path("run/model").exists()) == (2, True, False)


@pytest.mark.slow
def test_a_stopped_job_goes_on_from_a_source_that_was_copied_again(job, model, cli, monkeypatch):
    def press_ctrl_c(*_):
        raise KeyboardInterrupt

    shutil.copytree(model(), "source")
    with monkeypatch.context() as patch:
        patch.setattr(shards, "_write_index", press_ctrl_c)
        cli(*job, "recipe=fp8", "output_dir=run")
    shutil.rmtree("source")
    shutil.copytree(model(), "source", copy_function=shutil.copy)
    assert "Going on from an earlier run" in cli(*job, "recipe=fp8", "output_dir=run").err
    cli(*job, "recipe=fp8", "output_dir=unbroken")
    assert result_in("run")["layer_errors"] == result_in("unbroken")["layer_errors"]
    assert bytes_in("run/model") == bytes_in("unbroken/model")


@given(block_seconds=st.floats(0.1, 600), state_bytes=st.integers(5 << 20, 1 << 38))
def test_saving_a_large_state_takes_at_most_a_twentieth_of_the_time(block_seconds, state_bytes):
    cost = state_bytes / 200e6
    now = saves = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store.time, "monotonic", lambda: now)
        notes = store.Store(Path())
        for _ in range(80):
            now += block_seconds
            saves += notes.is_due(state_bytes)
    assert saves * cost <= now / 20 * 1.0001
    assert saves >= int(now / (20 * cost + block_seconds))


@given(
    st.dictionaries(
        st.text(min_size=1),
        st.tuples(st.sampled_from(list(shard_writer._DTYPES)), st.lists(st.integers(0, 3), max_size=3)),
    )
)
def test_a_shard_has_the_bytes_that_safetensors_writes(kinds):
    tensors = {}
    for name, (kind, shape) in kinds.items():
        dtype = getattr(torch, kind)
        tensors[name] = torch.empty(shape, dtype=dtype)
        tensors[name].reshape(-1).view(torch.uint8).random_(2 if kind == "bool" else 256)
    shard_writer._write_shard(Path("shard.safetensors"), tensors)
    assert Path("shard.safetensors").read_bytes() == save(tensors, {"format": "pt"})


@pytest.mark.parametrize("part", [(slice(1), slice(1)), (slice(1), slice(None)), (slice(None), slice(1, 2)), (1, 2)])
def test_a_view_of_any_stride_is_written_as_its_values(part, tmp_path):
    view = torch.arange(64, dtype=torch.int32).view(8, 8).T[part]
    with shard_writer.ShardWriter(1) as writer:
        writer.write(tmp_path / "shard", {"view": view})
    assert (tmp_path / "shard").read_bytes() == save({"view": view.contiguous()}, {"format": "pt"})


def costs_on_a_gpu(cli, job, experts, *words):
    shutil.rmtree("source", ignore_errors=True)
    save_family(Path("source"), "qwen3_moe", num_experts=experts)
    with stand_in_gpus() as gpus:
        assert cli(*job, *words, BARE).code == 0
    return gpus


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mxfp4_moe", "ptpc_fp8"])
def test_more_experts_cost_a_gpu_no_more_waits_and_no_more_rounding(recipe, job, cli):
    few, many = (costs_on_a_gpu(cli, job, experts, f"recipe={recipe}") for experts in (4, 16))
    assert many.waits == few.waits <= 6 * 3
    assert many.calls["bitwise_and_"] == few.calls["bitwise_and_"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "most_share"), [("gptq", 0), ("two_sided", 0.4)])
def test_a_solver_replays_its_columns_after_the_first_block(algorithm, most_share, job, model, cli, monkeypatch):
    """A tiny matrix has many short diagonals, which `two_sided` does not replay."""

    def launches(blocks):
        shutil.rmtree("source", ignore_errors=True)
        shutil.copytree(model(num_hidden_layers=blocks), "source")
        with stand_in_gpus() as gpus:
            assert cli(*job, "recipe=int4_gptq", f"recipe.algorithm={algorithm}", BARE).code == 0
        return gpus.calls

    def for_two_more_blocks(name):
        return many[name] - one[name]

    one, many = launches(1), launches(3)
    assert for_two_more_blocks("replay") == 2 * one["replay"] > 0
    monkeypatch.setattr(Replayed, "__call__", lambda loop, *tensors: loop.function(*tensors))
    assert for_two_more_blocks("baddbmm") <= most_share * launches(2)["baddbmm"]


@pytest.mark.slow
def test_a_text_that_grows_during_the_job_is_not_taken_for_the_one_that_was_read(job, model, cli, monkeypatch):
    def log_a_row(*arguments):
        with Path("log.txt").open("a") as log:
            log.write("One more row.")
        write_index(*arguments)

    shutil.copytree(model(), "source")
    Path("log.txt").write_text(" ".join(tiny.sentences(40)))
    words = [*job, "recipe=fp8", "recipe.calibration.dataset=log.txt", BARE, "output_dir=run"]
    write_index = shards._write_index
    monkeypatch.setattr(shards, "_write_index", log_a_row)
    assert cli(*words).code == 0
    assert "already holds" in cli(*words).err


@pytest.mark.slow
def test_a_forward_pass_that_changes_a_weight_fails_the_job(job, model, cli, monkeypatch):
    def change_a_norm(prediction, index, stored):
        stored[f"model.layers.{index}.input_layernorm.weight"].mul_(2)

    shutil.copytree(model(), "source")
    monkeypatch.setattr(Prediction, "advance", change_a_norm)
    done = cli(*job, "recipe=ptpc_fp8")
    assert (done.code, "model.layers.0.input_layernorm.weight" in done.err) == (3, True)


def test_the_state_lists_only_the_shards_that_came_before_it(monkeypatch):
    later_is_written, listed = threading.Event(), []

    def write_out_of_turn(path, _values):
        if path.name == "first":
            later_is_written.wait(10)
            time.sleep(0.05)
        later_is_written.set()
        return "checksum"

    monkeypatch.setattr(shard_writer, "_write_shard", write_out_of_turn)
    with shard_writer.ShardWriter(1) as writer:
        writer.write(Path("first"), {})
        writer.then(listed.extend)
        writer.write(Path("later"), {})
    assert listed == [Path("first")]
