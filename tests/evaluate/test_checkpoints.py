"""`hyperquant evaluate DIR --source M`, on checkpoints that hyperquant did not make."""

import json
import os
import shutil
from pathlib import Path

import local_hub
import pytest
import tiny
import torch
import transformers
from helpers import config_of, edit_json, edit_tensors, result_in, tensors_in
from local_server import serving
from plain_quark import export_with_quark
from plans import calibration_samples
from quantized_sources import STORAGES, quantize_tensors, save_release, save_tensors

from hyperquant.config import catalog
from hyperquant.model.expansion.quark import rounds_as_its_scheme
from hyperquant.quantize.quark_adapter import specs
from hyperquant.serve import server as servers

pytestmark = pytest.mark.slow


@pytest.fixture
def evaluate(cli, text):
    def run(checkpoint, source, *words, output_dir="run"):
        return cli("evaluate", checkpoint, "--source", source, *text[2:], f"output_dir={output_dir}", *words)

    return run


@pytest.fixture
def theirs(model):
    """A checkpoint in AWQ's layout."""
    return save_release(model("llama"), Path("awq").resolve(), "awq")[0]


def files_of(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


@torch.no_grad()
def kl_in_transformers(source, other, text):
    """The KL divergence on the `text` fixture, with both models as transformers loads them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    models = [transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in (source, other)]
    by_token = []
    for row in Path(text[2].partition("=")[2]).read_text().splitlines()[:4]:
        ids = torch.tensor([tokenizer.encode(json.loads(row)["text"])[:256]])
        expected, found = (each(ids).logits[0, :-1].float().log_softmax(-1) for each in models)
        by_token.append((expected.exp() * (expected - found)).sum(-1))
    return float(torch.cat(by_token).mean())


@pytest.mark.parametrize(
    ("family", "storage"),
    [("llama", "gptq"), ("llama", "gptq_v2"), ("llama", "int4_reordered"), ("llama", "int4"), ("mixtral", "awq")],
)
def test_rounded_weights_have_the_kl_that_transformers_finds(family, storage, model, text, evaluate):
    checkpoint, expansion = save_release(model(family), Path("theirs").resolve(), storage)
    before = files_of(checkpoint)
    done = evaluate(checkpoint, model(family))
    assert done.code == 0, done.err
    assert result_in("run")["fidelity"]["kl"] == pytest.approx(kl_in_transformers(model(family), expansion, text), 0.05)
    assert files_of(checkpoint) == before
    assert {path.name for path in Path("run").glob("[!.]*")} == {
        "hyperquant.log",
        "recipe.yaml",
        "report.html",
        "result.json",
    }
    assert "sound" not in done.out
    assert str(checkpoint) not in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("llama", ["recipe.scheme=fp8"]),
        ("llama", ["recipe.scheme=fp8", "recipe.export.format=compressed-tensors"]),
        ("granitemoe", ["recipe.scheme=mxfp4", "recipe.kv_cache=null"]),
    ],
)
def test_our_own_export_has_the_kl_of_its_run(family, words, quantized, model, evaluate):
    ours = quantized(family, *words)
    assert evaluate(ours.model_path, model(family)).code == 0
    measured = result_in("run")
    assert measured["fidelity"]["kl"] == pytest.approx(ours.fidelity.kl, rel=1e-4)
    assert ("--kv-cache-dtype" in measured["serve_command"]) == ("--kv-cache-dtype" in ours.serve_command)


@pytest.mark.parametrize("method", ["fp8", "modelopt"])
def test_static_scales_and_the_cache_are_applied_under_other_tools_names(method, quantized, model, evaluate):
    ours = quantized("llama", "recipe.scheme=fp8")
    shutil.copytree(ours.model_path, "theirs")
    declared = {"quant_method": "fp8", "activation_scheme": "static", "kv_cache_scheme": "static"}
    if method == "modelopt":
        declared = {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}

        def rename(tensors):
            for name in [name for name in tensors if name.endswith("_proj.output_scale")]:
                tensors[name.replace("output_scale", name.split(".")[-2][0] + "_scale")] = tensors.pop(name)

        edit_tensors("theirs", rename)
    edit_json(Path("theirs/config.json"), lambda config: config.update(quantization_config=declared))
    done = evaluate("theirs", model("llama"))
    assert done.code == 0, done.err
    assert result_in("run")["fidelity"]["kl"] == pytest.approx(ours.fidelity.kl, rel=1e-4)


def test_plain_quarks_experts_are_found_under_their_other_names(model, text, evaluate, quantized):
    source = model("mixtral")
    export_with_quark(source, "theirs", "uint4_wo_32", calibration_samples(source, text))
    done = evaluate("theirs", source)
    assert done.code == 0, done.err
    ours = quantized("mixtral", "recipe.scheme=uint4_wo_32", "recipe.kv_cache=null")
    assert result_in("run")["fidelity"]["kl"] == pytest.approx(ours.fidelity.kl, rel=0.25)


def test_it_is_an_ordinary_run(theirs, model, evaluate, cli, quantized, task_dir):
    assert evaluate(theirs, model("llama")).code == 0
    tasks = [f"task_dir={task_dir}", "recipe.evaluation.tasks=[pick]", "recipe.evaluation.max_gap=null"]
    again = cli("evaluate", "run", *tasks, "recipe.evaluation.limit=2")
    assert again.code == 0, again.err
    assert result_in("run")["recovery"][0]["samples"] == 2
    assert "quantized elsewhere" in cli("push", "run", "some/where").err

    ours = quantized("llama", "recipe.scheme=uint4_wo_32", "recipe.kv_cache=null").run_folder
    rows = json.loads(cli("compare", "run", ours, "--json").out)
    assert [row["note"] for row in rows] == [None, None]
    assert sum(row["recommended"] for row in rows) == 1

    assert evaluate(theirs, model("llama"), "recipe.evaluation.samples=2", output_dir="short").code == 0
    rows = json.loads(cli("compare", "short", "run", ours, "--json").out)
    assert ["another text" in str(row["note"]) for row in rows] == [True, False, False]
    assert "another text" in cli("compare", "short", "run", ours, "--format", "html").out

    edit_json(theirs / "config.json", lambda config: config.update(rope_theta=5))
    assert "changed" in cli("compare", "run").out
    shutil.rmtree(theirs)
    assert "no longer in" in cli("evaluate", "run").err
    assert cli("compare", "run", "--format", "html").code == 0


@pytest.mark.parametrize("output_dir", ["awq/release", "awq/release/inside", "made", "linked"])
def test_no_run_is_written_where_it_would_change_the_checkpoint(output_dir, theirs, model, evaluate, quantized):
    checkpoint = theirs
    if output_dir == "made":
        checkpoint = shutil.copytree(quantized("llama", "recipe.scheme=fp8").run_folder, "made") + "/model"
    if output_dir == "linked":
        shutil.copytree(quantized("llama", "recipe.scheme=fp8").run_folder, "linked")
        checkpoint = shutil.copytree(Path("linked/model").resolve(), "links", copy_function=os.symlink)
    before = files_of(checkpoint)
    done = evaluate(checkpoint, model("llama"), "overwrite=true", output_dir=output_dir)
    assert (done.code, "would change the checkpoint" in done.err) == (2, True), done.err
    assert files_of(checkpoint) == before


def test_mistakes_are_refused_before_a_run_is_made(theirs, model, evaluate, cli):
    other_blocks = save_release(model("llama"), Path("blocks"), "block_fp8_of_other_sizes")[0]
    wider = tiny.save_model(Path("wider"), "llama", intermediate_size=512)
    for done, said in [
        (cli("evaluate", theirs), "--source"),
        (evaluate(model("llama"), model("llama")), "declares no quantization"),
        (evaluate(theirs, wider), "is not the source of"),
        (evaluate(theirs, model("mixtral")), "is not the source of"),
        (evaluate(other_blocks, model("llama")), "cannot simulate"),
        (evaluate(theirs, model("llama"), "recipe.scheme=fp8"), "made already"),
        (evaluate("./nowhere", model("llama")), "There is no folder"),
    ]:
        assert (done.code, said in done.err) == (2, True), done.err
    assert not Path("run").exists()


def test_a_storage_with_no_reader_is_refused_with_advice_for_measuring(theirs, model, evaluate):
    edit_json(theirs / "config.json", lambda config: config["quantization_config"].update(version="gemv"))
    done = evaluate(theirs, model("llama"))
    assert (done.code, "docs/evidence.md" in done.err, "Start from" in done.err) == (2, True, False), done.err


def test_a_checkpoint_runs_with_its_own_config(theirs, model, evaluate):
    assert evaluate(theirs, model("llama")).code == 0
    edit_json(theirs / "config.json", lambda config: config.update(rms_norm_eps=1.0))
    assert evaluate(theirs, model("llama"), output_dir="changed").code == 0
    assert result_in("changed")["fidelity"]["kl"] > 3 * result_in("run")["fidelity"]["kl"]


@pytest.mark.parametrize(
    ("name", "value", "code"), [("up_proj.bias", 0, 0), ("up_proj.bias", 1, 2), ("act.scales", 2, 2)]
)
def test_a_tensor_that_would_be_passed_over_is_refused_and_an_earlier_run_stays(
    name, value, code, model, evaluate, quantized
):
    stored, _ = quantize_tensors(tensors_in(model("llama")), "awq")
    rows = stored["model.layers.0.mlp.up_proj.scales"].shape[1]
    stored[f"model.layers.0.mlp.{name}"] = torch.full((rows,), value, dtype=torch.float16)
    config = config_of(model("llama")) | {"quantization_config": STORAGES["awq"].declaration}
    shutil.copytree(quantized("llama", "recipe.scheme=fp8").run_folder, "run")
    done = evaluate(save_tensors(Path("theirs"), stored, config), model("llama"), "overwrite=true")
    assert (done.code, Path("run/model").exists()) == (code, bool(code)), done.err


@pytest.mark.parametrize("change", [{"qscheme": "per_tensor"}, {"symmetric": False}])
def test_quarks_inputs_must_be_rounded_as_ours_are(change, quantized, model, evaluate):
    shutil.copytree(quantized("llama", recipe="ptpc_int8").model_path, "theirs")
    assert evaluate("theirs", model("llama"), output_dir="sound").code == 0
    edit_json(
        Path("theirs/config.json"),
        lambda config: config["quantization_config"]["global_quant_config"]["input_tensors"].update(change),
    )
    done = evaluate("theirs", model("llama"))
    assert (done.code, "cannot simulate" in done.err) == (2, True), done.err


@pytest.mark.parametrize("scheme", catalog.schemes())
def test_every_scheme_of_ours_can_be_simulated(scheme):
    assert rounds_as_its_scheme(specs.layer_config(scheme).to_dict())


def test_a_servers_address_is_not_recorded(theirs, model, evaluate, monkeypatch):
    monkeypatch.setattr(servers._completion.retry, "sleep", lambda _seconds: None)
    with serving() as server:
        server.busy_for = 9
        assert evaluate(theirs, model("llama"), f"export_url={server.url}").code == 3
    assert "127.0.0.1" not in Path("run/result.json").read_text() + Path("run/report.html").read_text()


@pytest.mark.parametrize("storage", ["awq", "int4"])
def test_a_checkpoint_on_the_hub_is_measured_as_its_folder_is(storage, model, evaluate, cli, monkeypatch, tmp_path):
    checkpoint = save_release(model("llama"), Path("theirs").resolve(), storage)[0]
    assert evaluate(checkpoint, model("llama"), output_dir="local").code == 0
    with local_hub.serving(monkeypatch, tmp_path) as hub:
        hub.publish("acme/small-4bit", {path.name: path.read_bytes() for path in checkpoint.iterdir()})
        done = evaluate("acme/small-4bit", model("llama"))
        assert done.code == 0, done.err
    assert cli("evaluate", "run").code == 0
    assert result_in("run")["fidelity"]["kl"] == result_in("local")["fidelity"]["kl"]
    assert "vllm serve acme/small-4bit" in Path("run/report.html").read_text()
