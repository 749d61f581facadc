"""lm-eval's tasks on the source and the export."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
import transformers
from helpers import command, edit_tensors, tensors_in
from plans import plan_of

from hyperquant import RequestError, RunError
from hyperquant.config.schema import Evaluation
from hyperquant.evaluate.backends import InProcess, Served
from hyperquant.evaluate.scorer import Scorer, _paired
from hyperquant.model.folder import read_folder
from hyperquant.runtime.devices import choose_devices
from hyperquant.runtime.loading import load_whole


@pytest.fixture
def job(model, text, task_dir):
    return ["recipe=ptpc_int8", "gpu=mi300x", f"model={model()}", *text, f"task_dir={task_dir}", "output_dir=run"]


def tasks(*names, **options):
    return [f"recipe.evaluation.tasks=[{','.join(names)}]", *(f"recipe.evaluation.{k}={v}" for k, v in options.items())]


def read(name="result.json", folder="run"):
    return json.loads(Path(folder, name).read_text())


@pytest.fixture(scope="module")
def by_lm_eval(model, task_dir, tmp_path_factory):
    """The folder of what lm-eval's command logs, without and with a chat template. One process saves an import."""
    script = """
import sys
from lm_eval.__main__ import cli_evaluate

words = sys.argv[:]
for more in (["--output_path", "chat-False"], ["--output_path", "chat-True", "--apply_chat_template"]):
    sys.argv = words + more
    cli_evaluate()
"""
    words = ["--model", "hf", "--model_args", f"pretrained={model()}", "--device", "cpu", "--log_samples"]
    words += ["--tasks", f"{task_dir}/write.yaml,{task_dir}/pick.yaml", "--num_fewshot", "2", "--limit", "12"]
    folder = tmp_path_factory.mktemp("lm_eval")
    subprocess.run([sys.executable, "-c", script, *words], check=True, cwd=folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.long
@pytest.mark.guard
def test_the_sources_scores_are_those_of_lm_evals_own_command(chat, job, cli, by_lm_eval):
    done = cli(*job, *tasks("write", "pick", num_fewshot=2, limit=12, chat_template=chat, max_gap="null"))
    assert done.code == 0, done.err

    ours = read("scores.json")["source"]
    for name, metric, count in (("write", "exact_match", 24), ("pick", "acc", 12)):
        (log,) = (by_lm_eval / f"chat-{chat}").rglob(f"samples_{name}_*")
        rows = [json.loads(line) for line in log.read_text().splitlines()]
        assert len(rows) == count
        expected = [(row["doc_id"], row["filter"], row[metric]) for row in rows]
        assert [(row["doc_id"], row["filter"], row["metrics"][metric]) for row in ours[name]["samples"]] == expected
        if name == "write":
            assert [row["answers"] for row in ours[name]["samples"]] == [row["filtered_resps"] for row in rows]


@pytest.mark.slow
def test_every_kind_of_metric_gets_its_row_and_a_group_is_judged_whole(job, cli):
    done = cli(*job, *tasks("picks", "read", max_gap=0.5), "recipe.algorithm=rotation")
    assert done.code == 0, done.err
    rows = {(row["task"], row["metric"]): row for row in read()["recovery"]}
    assert rows["picks", "acc"]["samples"] == 120
    assert rows["picks", "acc"]["source"] == pytest.approx(
        (rows["pick", "acc"]["source"] + rows["pick_again", "acc"]["source"]) / 2
    )
    assert (rows["pick", "acc"]["group"], rows["pick", "acc"]["verdict"]) == ("picks", None)
    assert rows["pick_again", "f1"]["interval_percent"]
    perplexity = rows["read", "byte_perplexity"]
    assert perplexity["recovery_percent"] == pytest.approx(100 * perplexity["source"] / perplexity["quantized"])
    assert 99 < perplexity["recovery_percent"] < 101
    assert all(word in done.out for word in ("picks acc", "read byte_perplexity ↓", "95% interval"))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["granitemoehybrid", "mixtral"])
def test_hybrids_and_experts_generate(model_type, job, cli, model):
    done = cli(*job, f"model={model(model_type)}", "recipe=fp8", *tasks("write", limit=6, batch_size=3, max_gap="null"))
    assert done.code == 0, done.err
    assert len(read("scores.json")["export"]["write"]["samples"]) == 12


@pytest.mark.slow
def test_a_small_sample_is_called_one(job, cli):
    assert "too few samples to tell" in cli(*job, *tasks("pick", limit=8)).out


@pytest.mark.slow
def test_a_damaged_model_misses_the_gate_and_is_kept(job, cli):
    assert cli(*job, *tasks("read")).code == 0
    edit_tensors("run/model", lambda tensors: tensors["model.norm.weight"].mul_(4))
    done = cli("evaluate", "run", job[-2])
    assert (done.code, read()["status"]) == (4, "gate_missed")
    assert "read byte_perplexity keeps" in read()["error"]
    assert {row["verdict"] for row in read()["recovery"]} == {"lost"}
    assert "missed its accuracy gate" in done.out
    assert Path(read()["model_path"], "config.json").exists()


@pytest.mark.slow
def test_max_kl(job, cli):
    assert cli(*job, "recipe.evaluation.max_kl=1e-9").code == 4
    assert cli("evaluate", "run", "recipe.evaluation.max_kl=0.1").code == 0
    assert (read()["status"], read()["error"]) == ("done", None)
    assert cli("evaluate", "run", "recipe.evaluation.text=null").code == 2


@pytest.mark.slow
def test_the_source_is_scored_once_until_a_setting_or_its_content_changes(job, cli, model, task_dir):
    shutil.copytree(model(seed=11), "source")
    write_copy = shutil.copytree(task_dir, "tasks")
    Path(write_copy, "pick.yaml").write_text(
        (task_dir / "pick.yaml").read_text().replace(str(task_dir), str(Path("tasks").resolve()))
    )

    def scores_source(*words):
        done = cli(
            *job, "model=source", "task_dir=tasks", *tasks("pick", limit=5, max_gap="null"), "overwrite=true", *words
        )
        assert done.code == 0, done.err
        return "Scoring the source on pick" in read()["seconds"]

    assert scores_source()
    assert not scores_source("recipe=ptpc_fp8")
    for word in ("limit=6", "num_fewshot=1", "chat_template=true", "batch_size=2"):
        assert scores_source(f"recipe.evaluation.{word}")
    rows = Path("tasks/rows.jsonl")
    rows.write_text("".join(reversed(rows.read_text().splitlines(keepends=True))))
    assert scores_source()
    edit_tensors("source", lambda tensors: tensors["model.norm.weight"].mul_(2))
    assert scores_source()


@pytest.mark.slow
def test_a_moved_run_is_evaluated_on_other_tasks_without_quantizing(job, cli):
    Path("gone.txt").write_text(" ".join(tiny.sentences(9, seed=3)))
    cli(*job, "recipe=fp8", "recipe.calibration.dataset=gone.txt", *tasks("pick", max_gap=0.9))
    Path("gone.txt").unlink()
    Path("run").rename("moved")
    written = {file: file.stat().st_mtime_ns for file in Path("moved/model").glob("*.safetensors")}
    done = cli("evaluate", "moved", job[-2], *tasks("read"))
    assert done.code == 0, done.err
    assert (
        {row["task"] for row in read(folder="moved")["recovery"]}
        == read("scores.json", "moved")["source"].keys()
        == {"pick", "read"}
    )
    assert read(folder="moved")["model_path"] == str(Path("moved/model").resolve())
    assert written == {file: file.stat().st_mtime_ns for file in written}
    assert "gone.txt" in Path("moved/recipe.yaml").read_text()

    before = read(folder="moved")
    assert cli("evaluate", "moved", job[-2], *tasks("doubled")).code == 3
    assert cli("evaluate", "moved", "recipe.scheme=int8").code == 2
    assert read(folder="moved") == before


@pytest.mark.slow
def test_two_bos_tokens_fail_the_evaluation_and_the_model_stays(job, cli):
    done = cli(*job, *tasks("doubled", limit=2))
    assert done.code == 3
    assert "two BOS tokens" in done.err
    assert tensors_in(read()["model_path"])


def test_different_token_ids_are_never_compared():
    with pytest.raises(RunError, match="same token ids"):
        _paired("task", {"token_digest": "a", "samples": []}, {"token_digest": "b", "samples": []})


@pytest.mark.slow
def test_tasks_and_their_data_are_checked_before_quantizing(job, cli, task_dir):
    Path("evil.yaml").write_text("task: evil\nprocess_docs: !function evil.run")
    Path("evil.py").write_text("open('ran', 'w')")
    done = cli(*job, *tasks("gsm8kk", "evil.yaml"))
    assert (done.code, "Did you mean gsm8k?" in done.err, Path("ran").exists()) == (2, True, False)
    done = cli(*job, *tasks("no_data"))
    assert (done.code, "no_data or its data cannot be had" in done.err) == (2, True)
    assert "Quantizing" not in read()["seconds"]


@pytest.mark.slow
@pytest.mark.long
def test_a_built_in_task_out_of_reach_names_the_way_out(job):
    done = command(*job, *tasks("gsm8k"), env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty"})
    assert done.returncode == 2
    assert "recipe.evaluation.tasks=[]" in done.stderr


@pytest.mark.parametrize("line", ["task_dir: .", "evaluation: {task_dir: .}", "export_url: x", "engine_path: x"])
def test_a_recipe_cannot_name_a_task_folder_a_server_or_a_program(line, job, cli):
    Path("mine.yaml").write_text(f"scheme: fp8\n{line}")
    assert cli(*job, "recipe=mine.yaml").code == 2


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["recipe.evaluation.backend=server"], "needs running servers"),
        (["recipe.evaluation.backend=vllm", "engine_path=./nowhere"], "no program ./nowhere"),
        (["source_url=http://127.0.0.1:1"], "would not be used"),
        (["export_url=http://127.0.0.1:1"], "not made yet"),
    ],
)
def test_a_backend_that_cannot_work_is_refused_first(words, reason, job, cli):
    done = cli(*job, *tasks("pick"), *words)
    assert (done.code, reason in done.err, Path("run").exists()) == (2, True, False)


@pytest.mark.slow
def test_a_server_that_does_not_start_gives_its_cause(job, cli):
    Path("engine").write_text("#!/bin/sh\necho starting; echo 'ValueError: too little memory'; exit 1")
    Path("engine").chmod(0o755)
    done = cli(*job, *tasks("pick", backend="vllm"), "engine_path=./engine")
    assert (done.code, "ValueError: too little memory" in done.err) == (3, True)


@pytest.mark.slow
def test_a_vllm_that_was_not_asked_for_and_does_not_start_gives_way_with_a_warning(job, cli, monkeypatch):
    Path("engine").write_text("#!/bin/sh\necho 'ValueError: too little memory'; exit 1")
    Path("engine").chmod(0o755)
    monkeypatch.setattr("hyperquant.evaluate.runner.why_not_vllm", lambda *_: None)
    done = cli(*job, *tasks("pick", limit=2, max_gap="null"), "engine_path=./engine")
    assert done.code == 0, done.err
    assert any("too little memory" in warning for warning in read()["warnings"])
    assert read()["recovery"][0]["backend"] == "transformers"
    for said in (done.out, Path("run/report.html").read_text(), Path("run/model/README.md").read_text()):
        assert "Scored in transformers: pick." in said

    assert cli("evaluate", "run", job[-2], *tasks("pick", backend="transformers"), "engine_path=./engine").code == 0
    assert "vLLM" not in cli("evaluate", "run", job[-2], "engine_path=./engine").err


@pytest.mark.slow
def test_ifeval_alone_gets_the_chat_template_unless_the_recipe_says_otherwise(job, cli):
    def prompts():
        scores = read("scores.json")["source"]
        return scores["write"]["token_digest"], scores["small_ifeval"]["token_digest"]

    done = cli(*job, *tasks("write", "small_ifeval", limit=2, max_gap="null"))
    assert "With the chat template: small_ifeval." in done.out
    assert {(row["task"], row["chat_template"]) for row in read()["recovery"]} == {
        ("write", False),
        ("small_ifeval", True),
    }
    plain, chat = prompts()
    assert plain != chat
    done = cli("evaluate", "run", job[-2], "recipe.evaluation.chat_template=false")
    assert "meant to be run with a chat template" in done.err
    assert prompts() == (plain, plain)
    cli("evaluate", "run", job[-2], "recipe.evaluation.chat_template=true")
    assert prompts() == (chat, chat)


def test_a_server_gets_a_bos_token_for_each_task_that_has_no_template(model):
    source = read_folder(model())
    served = Served("http://127.0.0.1:1/v1", "model", 128, source, trust=False)
    for has_template in (False, True, False):
        served.start_task(Evaluation(chat_template=has_template))
        assert (served.tok_encode("the mill")[0] == served.tokenizer.bos_token_id) != has_template


@pytest.mark.slow
@pytest.mark.parametrize("short_of_memory", ["source", "export"])
def test_a_batch_that_is_too_large_is_halved_for_both_models(short_of_memory, job, cli, monkeypatch):
    largest = {}
    room = {"source": 8, "export": 8, short_of_memory: 2}
    call = InProcess._model_call

    def call_if_it_fits(self, rows):
        role = "export" if "tie_weights" in vars(self.model) else "source"
        if len(rows) > room[role]:
            raise torch.OutOfMemoryError("HIP out of memory. Tried to allocate 2.00 GiB.")
        largest[role] = self.batch_size
        return call(self, rows)

    monkeypatch.setattr(InProcess, "_model_call", call_if_it_fits)
    words = tasks("pick", limit={"source": 13, "export": 14}[short_of_memory], batch_size=8, max_gap="null")
    assert cli(*job, *words).code == 0
    assert largest == {"source": 2, "export": 2}
    assert read()["recovery"][0]["batch_size"] == 2
    assert (
        f"The {short_of_memory} ran out of memory on pick, so both models take it in batches of 2."
        in read()["warnings"]
    )

    largest.clear()
    assert cli("evaluate", "run", job[-2], "recipe.evaluation.batch_size=2").code == 0
    assert largest == {"export": 2}

    room["export"] = 0
    done = cli("evaluate", "run", job[-2], "recipe.evaluation.batch_size=1")
    assert (done.code, "even for one prompt" in done.err) == (3, True)


@pytest.mark.parametrize("open_reply", [True, False])
def test_a_tasks_prompt_reaches_a_template_that_reads_only_parts(open_reply, model):
    in_process = InProcess(transformers.AutoModelForCausalLM.from_pretrained(model()), tokenizer=tiny.make_tokenizer())
    served = Served("http://127.0.0.1/v1", "served", 512, read_folder(model()), trust=False)
    chat = [{"role": "user", "content": "the mill"}, {"role": "assistant", "content": "grinds"}]
    for backend in (in_process, served):
        backend.tokenizer.chat_template = "{% for m in messages %};{% for p in m.content %}{{ p.text }}{% endfor %}"
        backend.tokenizer.chat_template += "{% endfor %}"
        assert backend.apply_chat_template(chat, add_generation_prompt=open_reply) == ";the mill;grinds"


def test_tasks_are_refused_before_quantizing_if_the_model_cannot_fit_the_gpus(model):
    plan = plan_of(model(), "recipe=fp8", "recipe.evaluation.backend=transformers")
    needed = sum(tensor.nbytes for tensor in tensors_in(model()).values())

    def scorer_with(free):
        devices = SimpleNamespace(first=torch.device("cuda", 0), free_bytes=lambda: free)
        return Scorer(SimpleNamespace(plan=plan, progress=None, devices=devices), SimpleNamespace(tasks={}))

    scorer_with(needed + 1)
    with pytest.raises(RequestError, match="whole model in 16 bits"):
        scorer_with(needed - 1)


@pytest.mark.slow
def test_a_source_that_is_left_in_main_memory_is_warned_of(model):
    warnings = []
    full_gpu = SimpleNamespace(first=torch.device("cuda", 0), placement=lambda: {"device_map": "cpu"})
    load_whole(read_folder(model()), choose_devices("cpu"), False, warnings.append)
    assert warnings == []
    load_whole(read_folder(model()), full_gpu, False, warnings.append)
    assert "stays in main memory" in warnings[0]


@pytest.mark.slow
def test_the_standard_perplexity(job, cli, model):
    source = model(max_position_embeddings=2048)
    Path("long.txt").write_text("\n\n".join(tiny.sentences(130)))
    done = cli(*job, f"model={source}", "recipe.evaluation.perplexity=long.txt")
    assert done.code == 0, done.err
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(source).encode(Path("long.txt").read_text()))
    windows = ids[: len(ids) // 2048 * 2048].view(-1, 2048)
    [row] = read()["recovery"]
    assert (row["samples"], row["verdict"]) == (len(windows), None)
    with torch.no_grad():
        loss = transformers.AutoModelForCausalLM.from_pretrained(source)(windows, labels=windows).loss
    assert row["source"] == pytest.approx(math.exp(loss), rel=1e-3)
