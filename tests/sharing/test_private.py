"""Nothing private is in what gets shared."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from adapters import save_adapter
from helpers import bytes_in, edit_json

from hyperquant.core.private import without_folders
from hyperquant.formats.kept_files import cleaned
from hyperquant.model.folder import read_folder

pytestmark = pytest.mark.slow
FOR_PROGRAMS = ("model_path", "run_folder", "serve_command")


@pytest.mark.parametrize(
    "export", ["recipe=fp8", "recipe=int4_gptq recipe.export.format=compressed-tensors", "recipe=nf4"]
)
def test_no_text_and_no_path_is_in_the_export_the_page_or_the_result(export, model, cli, tmp_path):
    client = tmp_path / "My Drive" / "Acme Corp"
    base = shutil.copytree(model(), client / "base")
    adapter = save_adapter(client / "tuned", base)
    rows = [json.dumps({"text": f"Zq7 {sentence} Zq7"}) for sentence in tiny.sentences(8)]
    (client / "log.jsonl").write_text("\n".join(rows))
    texts = [f"recipe.{key}='{client}/log.jsonl'" for key in ("calibration.dataset", "evaluation.text")]
    done = cli(
        *export.split(),
        "gpu=mi355x",
        f"model={adapter}",
        *texts,
        "recipe.calibration.samples=4",
        "output_dir=run",
        "--json",
    )
    assert done.code == 0, done.err

    result = json.loads(done.out)
    assert result == json.loads(Path("run/result.json").read_text())
    assert result["fidelity"]["disagreements"][0]["sample"].startswith("row ")
    shared = bytes_in("run/model") | {"page": Path("run/report.html").read_bytes()}
    shared["compared"] = cli("compare", "run", "--format", "html").out.encode()
    for name, content in (shared | {"result": done.out.encode()}).items():
        assert [word for word in (b"Zq7", b"Acme", b"Drive") if word in content] == [], name
    assert [name for name, content in shared.items() if bytes(tmp_path) in content] == []
    if result.get("losses") and result["losses"].get("remedy"):
        del result["losses"]["remedy"]["command"]
    assert str(tmp_path) not in json.dumps({key: result[key] for key in result.keys() - FOR_PROGRAMS})


def test_a_failure_in_json_names_no_folder(model, cli, tmp_path):
    (tmp_path / "Acme Corp").mkdir()
    done = cli(
        "recipe=fp8", "gpu=mi355x", f"model={model()}", f"recipe.evaluation.text='{tmp_path}/Acme Corp/a.csv'", "--json"
    )
    assert (done.code, "a.csv" in done.out, "Acme" in done.out, "Acme" in done.err) == (2, True, False, True)


def test_only_paths_of_this_machine_are_cut(tmp_path):
    (tmp_path / "My Drive").mkdir()
    assert without_folders(f"See {tmp_path}/My Drive/base, and {tmp_path}/a/b.txt.") == "See base, and b.txt."
    assert without_folders(f"file://{tmp_path}/a/b") == "b"
    for text in (
        "data:image/png;base64," + "a=/b+/" * 50_000,
        "~/.cache/huggingface",
        "POST to /v1/chat/completions.",
        "https://huggingface.co/a/b",
        "q/k/v and 1/2",
        "/usr/bin/env",
    ):
        assert without_folders(text) == text


@pytest.mark.parametrize(
    ("before", "after"),
    [("scheme: fp8", "scheme: mxfp4"), ("attention: fp8", "attention: null"), ("seed: 0", "seed: 1")],
)
def test_a_recipe_that_was_edited_is_neither_pushed_nor_evaluated(before, after, project, hub, cli):
    recipe = Path("outputs/run/recipe.yaml")
    assert before in recipe.read_text()
    recipe.write_text(recipe.read_text().replace(before, after, 1))
    for done in (cli("push", "outputs/run", "me/tuned"), cli("evaluate", "outputs/run")):
        assert (done.code, "has been edited" in done.err) == (2, True), done.err
    assert not hub.private


def test_a_calibration_file_that_is_never_read_need_not_be_there(model, text, cli):
    shutil.copy(text[0].partition("=")[2], "mine.jsonl")
    Path("shared.yaml").write_text("scheme: ptpc_fp8\ncalibration: {dataset: mine.jsonl}\nevaluation: {text: null}")
    assert cli("recipe=shared.yaml", "gpu=mi355x", f"model={model()}", "output_dir=run").code == 0
    Path("mine.jsonl").unlink()
    for number, recipe in enumerate(("shared.yaml", "run/recipe.yaml")):
        assert cli(f"recipe={recipe}", "gpu=mi355x", f"model={model()}", f"output_dir=again{number}").code == 0
    assert cli("recipe=shared.yaml", "gpu=mi355x", f"model={model()}", "recipe.scheme=fp8").code == 2


@pytest.mark.parametrize("recorded", ["./", "/model", "org/a"])
def test_a_recorded_path_changes_nothing_else_in_a_card(recorded, model):
    source = shutil.copytree(model(), Path("source").resolve())
    edit_json(source / "config.json", lambda config: config.update(_name_or_path=recorded))
    card = "---\nbase_model: [org/a, org/b]\n---\nRun ./run.sh, see ../a.md, /v1/models and hf.co/org/model-7b.\n"
    (source / "README.md").write_text(card)
    assert cleaned(read_folder(source), "README.md").decode() == card


def test_no_verbs_json_names_a_folder_or_a_question(model, cli, tmp_path):
    source = shutil.copytree(model(), tmp_path / "Acme Corp" / "base")
    Path("faq.json").write_text(json.dumps({f"why is Zq7 of row {row} so late?": "because" for row in range(3)}))
    job = ["recipe=fp8", "gpu=mi355x", f"model={source}"]
    for words in (
        ["plan", *job, "recipe.layers={nothing: fp8}", f"task_dir={source}/tasks"],
        ["inspect", source],
        [*job, "recipe.evaluation.text=faq.json"],
    ):
        out = str(json.loads(cli(*words, "--json").out) | {"recipe": None}).lower()
        assert ("acme" in out, "zq7" in out) == (False, False), out


def test_a_finished_job_quotes_its_text_or_not_as_it_is_asked_again(model, text, cli):
    job = ["recipe=ptpc_fp8", "gpu=mi355x", f"model={model()}", *text, "output_dir=run", "--json"]
    for is_quoted in (False, True, False):
        [fed] = json.loads(cli(*job, f"quote_text={is_quoted}").out)["texts"]
        assert bool(fed["first_sample"]) == is_quoted


def test_a_run_that_was_evaluated_on_a_copy_of_its_hub_source_is_not_taken_for_edited(model, text, hub, cli):
    hub.publish("org/tiny", bytes_in(model()))
    assert cli("recipe=ptpc_fp8", "gpu=mi355x", "model=org/tiny", *text, "output_dir=run").code == 0
    assert cli("evaluate", "run", f"recipe.model={model()}").code == cli("evaluate", "run").code == 0
