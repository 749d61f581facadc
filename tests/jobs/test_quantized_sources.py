"""A quantized source, from the plan to the evidence: what is rounded again is as from its BF16 expansion."""

import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from helpers import bytes_in, edit_tensors, tensors_in
from local_hub import serving
from quantized_sources import STORAGES, bytes_of, save_release
from tiny_families import save_family
from torch.multiprocessing.reductions import StorageWeakRef

import hyperquant
from hyperquant.model.expansion import expanded
from hyperquant.model.locate import open_model
from hyperquant.runtime import reader
from hyperquant.runtime.devices import choose_devices
from hyperquant.runtime.loading import load_whole

pytestmark = pytest.mark.slow

UP = "model.layers.1.mlp.up_proj"
INT4 = ("recipe.scheme=int4_wo_32", "recipe.kv_cache=null")


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """release("llama", "int4") is the folders of a tiny model in that storage and of its expansion."""

    @cache
    def make(family="llama", storage="block_fp8"):
        folder = tmp_path_factory.mktemp(f"{family}-{storage}")
        original = save_family(folder / "original", family)
        return save_release(original, folder, storage, in_text_config=family == "kimi_k25")

    return make


def export_of(result):
    files = bytes_in(result.model_path)
    # The card names the source, and gives its size.
    del files["README.md"]
    return files


def assert_same_job(of_release, of_expansion):
    assert export_of(of_release) == export_of(of_expansion)
    assert of_release.fidelity == of_expansion.fidelity
    assert of_release.layer_errors == of_expansion.layer_errors


@pytest.mark.parametrize(
    ("family", "storage", "recipe"),
    [
        ("deepseek_v2", "block_fp8", "mxfp4"),
        ("qwen3_vl_moe", "block_fp8", "ptpc_fp8"),
        ("mistral3", "per_tensor_fp8", "fp8"),
        ("gpt_oss", "gpt_oss", "ptpc_fp8"),
        ("kimi_k25", "int4", "mxfp4"),
        ("mixtral", "modelopt_nvfp4", "mxfp4"),
        ("mixtral", "compressed_mxfp4", "ptpc_fp8"),
        ("llama", "compressed_channel_fp8", "int4_gptq"),
        ("llama", "int4_reordered", "nf4"),
    ],
)
def test_the_export_is_that_of_the_expansion(family, storage, recipe, release, quantized):
    source, expansion = release(family, storage)
    result = quantized(source, recipe=recipe)
    assert_same_job(result, quantized(expansion, recipe=recipe))
    assert result.size.source_bytes == sum(file.stat().st_size for file in source.glob("*.safetensors"))


def test_a_search_on_the_models_own_text(release, quantized):
    words = ["recipe.goal.max_kl=0.5", "recipe.algorithm=[]", "recipe.calibration.seq_len=16"]
    words += ["recipe.calibration.dataset=self", "recipe.evaluation.text=self", "recipe.evaluation.seq_len=16"]
    source, expansion = release()
    assert_same_job(quantized(source, *words, recipe="auto"), quantized(expansion, *words, recipe="auto"))


def test_tasks_and_a_later_evaluation(release, quantized, task_dir, cli):
    words = [f"task_dir={task_dir}", "recipe.evaluation.tasks=[read]", "recipe.evaluation.limit=4"]
    source, expansion = release()
    wanted = quantized(expansion, *words, recipe="mxfp4")
    run = shutil.copytree(quantized(source, recipe="mxfp4").run_folder, "run")
    done = cli("evaluate", run, *words)
    assert done.code == 0, done.err
    assert wanted.recovery
    assert json.loads(Path(run, "result.json").read_text())["recovery"] == wanted.model_dump(mode="json")["recovery"]


@pytest.mark.parametrize(
    ("family", "storage"),
    [("deepseek_v3", "block_fp8"), ("gpt_oss", "gpt_oss"), ("kimi_k25", "int4"), ("deepseek_v4", "deepseek_v4")],
)
def test_the_whole_model_is_that_of_the_expansion(family, storage, release):
    models = [load_whole(expanded(open_model(str(f))), choose_devices("cpu"), False) for f in release(family, storage)]
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=0)
    assert "quantization_config" not in str(models[0].config)


def test_no_more_than_a_block_is_expanded_at_a_time(release, text, monkeypatch):
    alive = []
    blocks_at_once = []

    def expand(weight, *others):
        values = real(weight, *others)
        alive.append((weight.codes.split(".")[2], StorageWeakRef(values.untyped_storage())))
        blocks_at_once.append(len({block for block, storage in alive if not storage.expired()}))
        return values

    real = reader.dequantize
    monkeypatch.setattr(reader, "dequantize", expand)
    original = save_family(Path("original"), "llama", num_hidden_layers=5)
    source, _ = save_release(original, Path(), "block_fp8")
    hyperquant.run("fp8", "mi355x", model=source, output_dir="run", overrides=text)
    # The last tensor of a block may outlive it until the next block has been read.
    assert 1 <= max(blocks_at_once) <= 2


def test_verify_compares_with_a_quantized_source(release, quantized, cli):
    source, _ = release()
    run = quantized(source, recipe="mxfp4").run_folder
    assert cli("verify", run, "--source", source).code == 0

    other = shutil.copytree(source, "other")
    edit_tensors(other, lambda tensors: tensors[f"{UP}.weight_scale_inv"][1].mul_(3))
    done = cli("verify", run, "--source", other, "--json")
    assert done.code == 3
    assert [fault["where"] for fault in json.loads(done.out)["faults"]] == [f"{UP}.weight"]


@pytest.mark.parametrize("storage", ["block_fp8", "modelopt_nvfp4"])
def test_a_source_on_the_hub(storage, release, quantized, text, plan, monkeypatch, tmp_path):
    source, _ = release("llama", storage)
    with serving(monkeypatch, tmp_path) as hub:
        hub.publish("example/tiny-fp8", bytes_in(source))
        planned = plan("recipe=mxfp4", "gpu=mi355x", "model=example/tiny-fp8")
        assert planned["this_machine"]["download_bytes"] == bytes_of(tensors_in(source))
        result = hyperquant.run("mxfp4", "mi355x", model="example/tiny-fp8", output_dir="run", overrides=text)
    assert export_of(result) == export_of(quantized(source, recipe="mxfp4"))


@pytest.mark.parametrize(
    ("storage", "words", "warning"),
    [
        ("block_fp8", ["recipe=ptpc_fp8"], "no smaller"),
        ("compressed_group_fp8", ["recipe=ptpc_fp8"], "hardly smaller"),
        ("int4", ["recipe=fp8"], "no smaller"),
        ("block_fp8", ["recipe=mxfp4"], None),
    ],
)
def test_the_plan_gives_the_stored_size_and_warns_if_little_is_gained(storage, words, warning, release, plan):
    source, expansion = release("llama", storage)
    planned = plan(*words, "gpu=mi355x", f"model={source}")
    of_expansion = plan(*words, "gpu=mi355x", f"model={expansion}")
    assert planned["code"] == 0
    assert planned["size"] == of_expansion["size"] | {"source_bytes": bytes_of(tensors_in(source))}
    assert planned["this_machine"]["disk_bytes"] == of_expansion["this_machine"]["disk_bytes"]
    added = [sentence for sentence in planned["warnings"] if sentence not in of_expansion["warnings"]]
    assert len(added) == bool(warning)
    assert all(warning in sentence and STORAGES[storage].title in sentence for sentence in added)


def test_a_release_that_runs_well_is_served_as_it_is_or_else_made_smaller(release, plan):
    source, expansion = release()
    assert plan("gpu=mi355x", f"model={expansion}")["recommended"] == "ptpc_fp8"
    options = plan("gpu=mi355x", f"model={source}")
    sizes = {option["scheme"]: option["export_bytes"] for option in options["options"]}
    assert "Q4_K_M" not in sizes
    assert (options["recommended"], sizes["source"]) == ("source", bytes_of(tensors_in(source)))
    # On a GPU that it only just misses, something smaller is recommended.
    fit = plan("recipe=ptpc_fp8", "gpu=mi355x", f"model={source}")["fit"]
    needed = fit["overhead_bytes"] + fit["kv_cache_bytes"] + 0.9 * sizes["source"]
    smaller = plan("gpu=mi355x", f"gpu.memory_gb={needed / 0.92 / 2**30}", f"model={source}")["recommended"]
    assert sizes[smaller] < 0.9 * sizes["source"]


@pytest.mark.parametrize(
    ("words", "title"),
    [
        (["recipe=gguf_q8_0"], "GGUF"),
        (["recipe=auto", "engine=llamacpp"], "GGUF"),
        (["recipe=fp8", "recipe.kv_cache=null", "recipe.export.format=onnx"], "ONNX"),
    ],
)
def test_formats_that_need_a_plain_copy_refuse_it(words, title, release, plan):
    planned = plan(*words, "gpu=mi300x", f"model={release()[0]}")
    assert planned["code"] == 2
    assert f"{title} is made from an unquantized copy" in planned["reasons"][0]["message"]


def lose_a_scale(tensors):
    del tensors[f"{UP}.weight_scale_inv"]


def spoil_a_scale(tensors):
    tensors[f"{UP}.weight_scale_inv"][0, 0] = torch.nan


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lose_a_scale, f"{UP}.weight_scale_inv: This scale is missing"),
        (spoil_a_scale, f"{UP}.weight: The source holds NaN"),
    ],
)
def test_a_damaged_scale_stops_the_job_and_leaves_no_shard(damage, words, release, cli, text):
    source = shutil.copytree(release()[0], "damaged")
    edit_tensors(source, damage)
    done = cli("recipe=mxfp4", "gpu=mi355x", f"model={source}", *text, "output_dir=run")
    assert done.code == 2
    assert words in done.err
    assert not list(Path().glob("run/**/*.safetensors"))


def test_an_expansion_that_kept_the_releases_config(release, quantized):
    source, expansion = release()
    stale = Path(shutil.copytree(expansion, "stale")).absolute()
    shutil.copy(source / "config.json", stale)
    result = quantized(stale, recipe="mxfp4")
    assert any("no weight is quantized" in warning for warning in result.warnings)
    assert export_of(result) == export_of(quantized(source, recipe="mxfp4"))


@pytest.mark.parametrize(
    ("family", "storage", "method"),
    [
        ("gpt_oss", "gpt_oss", "mxfp4"),
        ("kimi_k25", "int4", "compressed-tensors"),
        ("deepseek_v4", "deepseek_v4", "fp8"),
        ("mistral3", "per_tensor_fp8", "fp8"),
    ],
)
def test_inspect_counts_the_weights_and_shows_the_stored_tensors(family, storage, method, release, cli):
    source, expansion = release(family, storage)
    summary = json.loads(cli("inspect", source, "--json").out)
    assert summary["quantization"] == method
    assert summary["parameters"] == sum(tensor.numel() for tensor in tensors_in(expansion).values())
    assert sum(group["bytes"] for group in summary["tensors"]) == bytes_of(tensors_in(source))
