"""The loss is traced to the layers that cause it, and the advised override wins back about what it says."""

import json
import shlex
import shutil
from collections import Counter
from pathlib import Path
from weakref import WeakSet

import pytest
import torch
from helpers import edit_tensors
from tiny_families import FAMILIES, save_family

from hyperquant.analysis import losses as measure
from hyperquant.analysis import probes
from hyperquant.core.run_files import read_result
from hyperquant.jobs import stages
from hyperquant.runtime.skeleton import Skeleton

pytestmark = pytest.mark.slow
INT4 = ["recipe.scheme=int4_wo_32", "gpu=mi300x"]
LONG = pytest.mark.long


def planted(folder, pattern):
    """A copy of the model in which rounding hurts the layers whose names hold `pattern`, and nothing else has changed.

    In each, one column of every group is made large, and the norm or layer that feeds that column small.
    """
    feeders = {"down_proj": "up_proj", "mlp.gate_proj": "post_attention_layernorm"}

    def plant(tensors):
        for name in [name for name in tensors if pattern in name]:
            [leaf] = [leaf for leaf in feeders if leaf in name]
            tensors[name][:, ::32] *= 16
            tensors[name.replace(leaf, feeders[leaf])][::32] /= 16
            if leaf == "mlp.gate_proj":
                tensors[name.replace("gate_proj", "up_proj")][:, ::32] *= 16

    edit_tensors(shutil.copytree(folder, "source"), plant)
    return "source"


def run(cli, *words, name="run"):
    done = cli(*words, f"output_dir={name}")
    assert done.code == 0, done.err
    return read_result(Path(name))


def follow(cli, result):
    return run(cli, *shlex.split(result.losses.remedy.command)[1:], name="advised")


def shares(result, *keys):
    sums = Counter()
    for loss in result.losses.groups:
        sums[tuple(getattr(loss, key) for key in keys)] += loss.kl / result.fidelity.kl
    return sums


@pytest.mark.parametrize(
    ("pattern", "culprits", "algorithm"),
    [
        ("down_proj", {(0, "mlp", "down"), (1, "mlp", "down")}, "[]"),
        ("1.mlp.gate_proj", {(1, "mlp", "gate, up")}, "[]"),
        pytest.param("down_proj", {(0, "mlp", "down"), (1, "mlp", "down")}, "[rotation]", marks=LONG),
    ],
)
def test_the_advice_mends_the_planted_layers_as_it_says(pattern, culprits, algorithm, model, text, cli):
    source = planted(model("mistral"), pattern)
    result = run(cli, *INT4, f"model={source}", *text, f"recipe.algorithm={algorithm}")
    by_group = shares(result, "block", "role", "layers")
    assert sum(by_group.values()) == pytest.approx(1)
    assert {group for group, _ in by_group.most_common(len(culprits))} == culprits

    remedy = result.losses.remedy
    assert set(remedy.groups) <= culprits
    advised = follow(cli, result)
    assert result.fidelity.kl - advised.fidelity.kl == pytest.approx(remedy.kl_gain, rel=0.35)
    # Only the headers' length is not known to the byte.
    assert advised.size.export_bytes - result.size.export_bytes == pytest.approx(remedy.extra_bytes, abs=200)
    assert remedy.override in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("llama", ("recipe.algorithm=[rotation,smoothquant]", "recipe.scheme=fp8")),
        ("granitemoehybrid", ("recipe.scheme=ptpc_fp8", "recipe.kv_cache=null")),
        pytest.param("qwen3", ("recipe.algorithm=[balance,clip,gptq]", "recipe.scheme=uint4_wo_32"), marks=LONG),
        pytest.param("llama", ("recipe.algorithm=online_rotation", "recipe.scheme=mxfp4"), marks=LONG),
        pytest.param("mixtral", ("recipe.algorithm=[rotation,balance]", "recipe.scheme=ptpc_fp8"), marks=LONG),
        pytest.param("phi3", ("recipe.algorithm=smoothquant",), marks=LONG),
        pytest.param("gemma2", ("recipe.algorithm=awq", "recipe.scheme=uint4_wo_32"), marks=LONG),
        pytest.param("qwen2_moe", (), marks=LONG),
    ],
)
def test_the_traced_loss_is_the_measured_one_before_any_scaling(family, words, quantized):
    """A factor or a rotation that was taken for an error would make it a hundred times as large."""
    result = quantized(family, *words)
    # In a model with experts, much of the measured loss is that of tokens which go to another expert.
    least = 0.15 if ("experts",) in shares(result, "role") else 0.5
    assert least < result.losses.traced_kl / result.fidelity.kl < 2
    assert max(shares(result, "block", "role", "layers").values()) < 0.5
    if family == "granitemoehybrid":
        assert set(shares(result, "role")) == {("mixer",), ("attention",), ("experts",), ("shared_experts",)}


@LONG
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_is_traced(name, quantized, tmp_path):
    result = quantized(save_family(tmp_path / name, name), "recipe.scheme=ptpc_fp8", "recipe.evaluation.samples=2")
    assert result.losses.groups, result.losses.unavailable
    assert result.losses.traced_kl < 3 * result.fidelity.kl


def test_rescaled_channels_are_not_taken_for_errors_within_a_part(model, text, cli):
    source = planted(model("mistral"), "down_proj")
    result = run(cli, *INT4, f"model={source}", *text, "recipe.algorithm=balance")
    assert 0.5 < result.losses.traced_kl / result.fidelity.kl < 2
    assert shares(result, "layers")["down",] < 0.4


def test_the_cache_is_kept_apart_from_the_projections_that_fill_it(quantized):
    kl = {}
    for cache in ("fp8", "null"):
        result = quantized("llama", f"recipe.kv_cache={cache}")
        kl[cache] = {key: share * result.losses.traced_kl for key, share in shares(result, "layers").items()}
    assert kl["fp8"].pop(("KV cache",)) > 0
    assert kl["fp8"] == pytest.approx(kl["null"], rel=0.05)


def test_a_quantized_head_has_its_share(model, text, cli):
    words = ["recipe=ptpc_fp8", "gpu=mi300x", *text]
    result = run(
        cli,
        *words,
        f"model={model('mistral')}",
        "recipe.layers={head: int4_wo_32}",
        "engine=transformers",
        "allow_emulated=true",
    )
    assert shares(result, "block", "role").most_common(1)[0][0] == (None, "head")


@LONG
def test_quantized_routers_say_why_nothing_is_traced(model, text, cli):
    words = ["recipe=ptpc_fp8", "gpu=mi300x", f"model={model('qwen3_moe')}", "recipe.layers={router: ptpc_fp8}"]
    assert run(cli, *words, *text).losses.groups == ()
    assert "routers are quantized" in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("granitemoehybrid", ["recipe=fp8", "gpu=mi300x"]),
        ("llama", ["recipe.scheme=int4_wo_32", "gpu=t4", "recipe.exclude_layers=[first:1]"]),
        pytest.param("llama", ["recipe=fp8", "gpu=h100", "engine=sglang"], marks=LONG),
        pytest.param("llama", ["recipe=nf4", "gpu=t4"], marks=LONG),
        pytest.param("mixtral", ["recipe=mxfp4", "gpu=mi355x", "recipe.layers={attention: ptpc_fp8}"], marks=LONG),
    ],
)
def test_the_plan_accepts_the_command_as_a_shell_would_pass_it(family, words, model, text, cli):
    result = run(cli, *words, f"model={model(family)}", *text, name="a run's folder")
    done = cli("plan", *shlex.split(result.losses.remedy.command)[1:], "--json")
    assert done.code == 0, done.out
    assert result.losses.remedy.scheme != "ptpc_fp8" or "gpu=t4" not in words
    assert json.loads(done.out)["size"]["export_bytes"] > result.size.export_bytes


def test_a_job_outlives_a_backward_pass_that_runs_out_of_memory(model, text, cli, monkeypatch):
    def fail(*_arguments):
        raise torch.OutOfMemoryError("Out of memory")

    monkeypatch.setattr(probes, "run_with_gradients", fail)
    result = run(cli, *INT4, f"model={model()}", *text)
    assert (result.status, "Out of memory" in result.losses.unavailable) == ("done", True)
    assert any("where the loss comes from" in warning for warning in result.warnings)


def test_no_block_is_loaded_while_another_is_held(model, text, cli, monkeypatch):
    weights = WeakSet()
    held = []
    load_block = Skeleton.load_block

    def count_and_load(skeleton, index, *arguments):
        held.append(len(weights))
        load_block(skeleton, index, *arguments)
        weights.add(skeleton.blocks[index].mlp.down_proj.weight.untyped_storage())

    def start_counting(*arguments):
        monkeypatch.setattr(Skeleton, "load_block", count_and_load)
        return measure.measure_losses(*arguments)

    monkeypatch.setattr(stages, "measure_losses", start_counting)
    assert run(cli, *INT4, f"model={model()}", *text).losses.groups
    assert set(held) == {0}


def test_the_command_follows_a_moved_run_and_keeps_its_settings(model, text, cli):
    Path("tasks").mkdir()
    run(cli, *INT4, f"model={model()}", *text, "task_dir=tasks")
    moved = Path("run").rename("moved").absolute()
    assert cli("evaluate", moved).code == 0
    words = shlex.split(read_result(moved).losses.remedy.command)
    assert {f"recipe={moved}/recipe.yaml", f"task_dir={moved.parent}/tasks"} <= set(words)
