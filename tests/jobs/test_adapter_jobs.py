"""A job on an adapter gives the export and the evidence that peft's merged model gives, and never its base's."""

import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
from adapters import differing, merged_by_peft, save_adapter
from helpers import config_of, edit_json, tensors_in
from plans import plan_of
from safetensors.torch import load_file, save_file

from hyperquant.config.compose import request_from
from hyperquant.evaluate import runner
from hyperquant.runtime.devices import choose_devices

TEMPLATE = tiny.CHAT_TEMPLATE.replace("assistant:", "<reply>")


@pytest.fixture(scope="module")
def tuned(model, tmp_path_factory):
    """A fine-tune with a new token and template, as an adapter and as peft's merge of it."""
    folder = tmp_path_factory.mktemp("tuned")
    base = model("llama")
    options = {"target_modules": "all-linear", "modules_to_save": ["embed_tokens", "lm_head"]}
    adapter = save_adapter(folder / "adapter", base, vocabulary=392, **options)
    merged_by_peft(adapter, base, 392).save_pretrained(folder / "merged")
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<reply>"])
    tokenizer.chat_template = TEMPLATE
    for place in (adapter, folder / "merged"):
        tokenizer.save_pretrained(place)
        (place / "generation_config.json").write_text('{"eos_token_id": [1, 5]}')
    return SimpleNamespace(base=base, adapter=adapter, merged=folder / "merged")


def require_same_outcome(ours, theirs):
    assert differing(tensors_in(ours.model_path), tensors_in(theirs.model_path)) == []
    assert config_of(ours.model_path) == config_of(theirs.model_path)
    assert ours.fidelity == theirs.fidelity
    assert ours.recovery == theirs.recovery


@pytest.mark.slow
def test_the_export_and_its_fidelity_are_those_of_pefts_merged_model(tuned, quantized):
    ours, theirs = quantized(tuned.adapter), quantized(tuned.merged)
    require_same_outcome(ours, theirs)
    export = Path(ours.model_path)
    for file in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        assert (export / file).read_bytes() == (tuned.adapter / file).read_bytes()
    assert not list(export.glob("adapter*"))

    assert (ours.model, ours.base_model) == (tuned.adapter.name, tuned.base.name)
    assert "base_model" not in theirs.model_dump()
    assert f"the LoRA adapter adapter, merged into {tuned.base.name}" in (export / "README.md").read_text()
    assert str(tuned.base) not in (export / "README.md").read_text()


@pytest.mark.long
@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        ("int4_gptq", ["recipe.algorithm=[rotation,gptq]"]),
        ("fp8", ["recipe.calibration.dataset=self", "recipe.calibration.seq_len=32"]),
        (
            "fp8",
            ["recipe.evaluation.tasks=[read,write]", "recipe.evaluation.limit=6", "recipe.evaluation.max_gap=null"],
        ),
        ("fp8", ["workers=2"]),
        ("nf4", []),
        ("auto", ["recipe.goal.max_kl=0.5"]),
    ],
    ids=["algorithms", "self", "tasks", "workers", "nf4", "search"],
)
def test_each_kind_of_job_works_on_the_merged_model(recipe, words, tuned, quantized, task_dir):
    words = [*words, f"task_dir={task_dir}"]
    require_same_outcome(*(quantized(source, *words, recipe=recipe) for source in (tuned.adapter, tuned.merged)))


@pytest.mark.slow
def test_verify_compares_with_the_merged_model(tuned, quantized, cli, model):
    run = quantized(tuned.adapter).run_folder
    assert cli("verify", run, "--source", tuned.adapter).code == 0
    assert cli("verify", run, "--source", tuned.base).code == 3
    assert cli("verify", run, "--source", tuned.adapter, "--base-model", model("llama", seed=1)).code == 3


@pytest.mark.slow
def test_a_finished_run_notices_another_base(tuned, quantized, cli, model):
    run = shutil.copytree(quantized(tuned.adapter).run_folder, Path("run").resolve())
    done = cli("evaluate", run, f"recipe.base_model={model('llama', seed=1)}")
    assert done.code == 2
    assert "base/model.safetensors changed" in " ".join(done.err.split())


@pytest.mark.long
def test_a_sweep_keeps_its_model_only_while_the_adapter_is_the_same(tuned, cli, text):
    adapter = shutil.copytree(tuned.adapter, Path("adapter"))
    words = ["-m", "recipe=fp8", "gpu=mi300x", f"model={adapter}", "output_dir=sweep", *text]
    assert [cli(*words).code, cli(*words).code] == [0, 0]
    edit_json(adapter / "adapter_config.json", lambda config: config.update(lora_alpha=30))
    changed = cli(*words)
    assert changed.code == 2
    assert "overwrite=true" in changed.out


@pytest.mark.slow
def test_nan_in_an_adapter_is_refused_before_any_work(tuned, cli):
    adapter = shutil.copytree(tuned.adapter, Path("adapter"))
    tensors = load_file(tuned.adapter / "adapter_model.safetensors")
    tensors["base_model.model.model.layers.1.mlp.up_proj.lora_A.weight"][0, 0] = float("nan")
    save_file(tensors, adapter / "adapter_model.safetensors")
    done = cli("recipe=mxfp4", "gpu=mi355x", f"model={adapter}")
    assert done.code == 2
    assert "model.layers.1.mlp.up_proj.weight" in done.err


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["recipe=gguf_q8_0"], "GGUF is made from a whole model on disk"),
        (["recipe.scheme=int8", "recipe.export.format=onnx"], "ONNX is made from a whole model on disk"),
        (["recipe=fp8", "recipe.evaluation.tasks=[gsm8k]", "recipe.evaluation.backend=vllm"], "backend=transformers"),
        (["recipe=fp8", "bench.enabled=true"], "source_url="),
    ],
)
def test_the_plan_refuses_what_needs_the_merged_model_on_disk(words, reason, tuned, plan):
    planned = plan("gpu=mi300x", f"model={tuned.adapter}", *words)
    assert planned["code"] == 2
    assert reason in json.dumps(planned)


def test_tasks_are_not_run_in_vllm_by_default(tuned):
    planned = plan_of(tuned.adapter, "recipe=fp8")
    assert "is an adapter" in runner.why_not_vllm(planned, choose_devices("cpu"))


@contextmanager
def server_of(name):
    class Models(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"data": [{"id": name}, {"id": "the-lora"}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Models) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.long
def test_the_base_is_never_served_as_the_source(tuned, quantized, cli, task_dir):
    run = shutil.copytree(quantized(tuned.adapter).run_folder, Path("run").resolve())
    done = cli("bench", run, "bench.input_len=16", "bench.output_len=4")
    assert (done.code, "source_url=URL" in done.err) == (2, True)
    tasks = ["recipe.evaluation.tasks=[pick]", f"task_dir={task_dir}", "recipe.evaluation.backend=server"]
    with server_of(f"/served/{tuned.base.name}") as url:
        for verb, words in (("bench", ["bench.input_len=16", "bench.output_len=4"]), ("evaluate", tasks)):
            done = cli(verb, run, f"source_url={url}", f"export_url={url}", *words)
            assert done.code == 2
            assert "the adapter's base and not the fine-tune" in " ".join(done.err.split())


def test_a_skipped_job_gives_no_command_that_would_fail_or_serve_the_base(tuned, cli):
    done = cli("recipe=nvfp4_tuned", "gpu=mi210", f"model={tuned.adapter}", "on_unsupported=skip", "output_dir=run")
    result = json.loads(Path("run/result.json").read_text())
    assert (done.code, result["status"], result["model_path"]) == (0, "skipped", str(tuned.adapter))
    assert result["serve_command"] is None
    assert "is an adapter" in result["warnings"][0]


def test_the_plan_names_the_base_and_inspect_needs_none(tuned, plan, cli):
    assert plan("recipe=fp8", "gpu=mi300x", f"model={tuned.adapter}")["recipe"]["base_model"] == str(tuned.base)
    for source, has_gguf in ((tuned.merged, True), (tuned.adapter, False)):
        assert ("q4_k" in json.dumps(plan("gpu=mi300x", "engine=llamacpp", f"model={source}")).lower()) == has_gguf
    adapter = shutil.copytree(tuned.adapter, Path("adapter"))
    edit_json(adapter / "adapter_config.json", lambda config: config.update(base_model_name_or_path="/gone/base"))
    described = cli("inspect", adapter).out
    assert "PEFT adapter" in described
    assert "/gone/base" in described


@pytest.mark.slow
def test_a_recipes_base_goes_with_its_adapter():
    Path("mine.yaml").write_text("extends: fp8\nmodel: team/a\nbase_model: team/base\nbase_revision: v1\n")

    def base_with(*words):
        recipe = request_from(["recipe=mine.yaml", "gpu=mi300x", *words]).recipe
        return recipe.base_model, recipe.base_revision

    assert base_with() == ("team/base", "v1")
    assert base_with("model=team/b") == (None, None)
    assert base_with("recipe.base_model=team/other") == ("team/other", None)
    assert base_with("model=team/b", "recipe.base_model=team/base", "recipe.base_revision=v2") == ("team/base", "v2")
