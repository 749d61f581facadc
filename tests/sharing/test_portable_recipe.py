"""A run's recipe finds its files wherever it goes, and knows when they are not the same."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from helpers import bytes_in, edit_json, edit_tensors, text_of
from hypothesis import given
from hypothesis import strategies as st

from hyperquant.config import digests
from hyperquant.config.compose import request_from
from hyperquant.jobs.folder import RunFolder
from hyperquant.jobs.planner import judge
from hyperquant.jobs.sweep.sweep import _has_outdated_scores
from hyperquant.planning.own_tasks import task_digests

pytestmark = pytest.mark.slow
RECIPE = "outputs/run/recipe.yaml"
NO_TASKS = "recipe.evaluation.tasks=[]"
CHANGES = {
    "recipe.calibration.dataset": "data/chat.jsonl",
    "recipe.evaluation.text": "data/held_out.jsonl",
    "model": "models/tuned",
}


def verdict_of(recipe, *words):
    return judge(request_from([f"recipe={recipe}", "gpu=mi300x", *words]))


def files_used(recipe, *words):
    verdict = verdict_of(recipe, NO_TASKS, *words)
    assert not verdict.reasons, text_of(verdict.reasons)
    assert not [warning for warning in verdict.warnings if "digest" in warning]
    found = verdict.plan.recipe
    return [Path(name) for name in (found.calibration.dataset, found.evaluation.text, found.model)]


def files_in(project):
    return [project / name for name in CHANGES.values()]


def saved(run="outputs/run"):
    return yaml.safe_load(Path(run, "recipe.yaml").read_text())


def change(path):
    if path.is_dir():
        edit_tensors(path, lambda tensors: tensors["model.norm.weight"].mul_(2))
    else:
        path.write_text(path.read_text() + '{"text": "One more row."}\n')


def test_it_has_relative_paths_and_a_digest_for_each(made_project):
    text = (made_project / RECIPE).read_text()
    assert str(made_project.parent) not in text
    assert text.startswith("# hyperquant recipe=./recipe.yaml gpu=mi300x engine=vllm task_dir=../../tasks\n")
    recipe = yaml.safe_load(text)
    assert (recipe["model"], recipe["calibration"]["dataset"]) == ("../../models/tuned", "../../data/chat.jsonl")
    assert list(recipe["digests"]) == ["model", "calibration", "evaluation", "tasks"]


def test_a_moved_project_gives_the_same_export(project, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    moved = project.rename(project.parent / "a colleague's copy")
    done = cli(f"recipe={moved / RECIPE}", "gpu=mi300x", NO_TASKS, "output_dir=again")
    assert done.code == 0, done.err
    again, first = bytes_in("again/model"), bytes_in(moved / "outputs/run/model")
    del again["README.md"], first["README.md"]
    assert again == first


@pytest.mark.parametrize("place", ["run", "archive/2026/12/run", "../elsewhere/run"])
def test_a_moved_run_finds_its_files(place, project, monkeypatch, tmp_path):
    run = (project / place).resolve()
    run.parent.mkdir(parents=True, exist_ok=True)
    (project / "outputs/run").rename(run)
    monkeypatch.chdir(tmp_path)
    assert files_used(run / "recipe.yaml") == files_in(project)


@pytest.mark.parametrize("place", [".", "recipes", "shared/a/b"])
def test_the_recipe_alone_finds_the_data_beside_it(place, project, monkeypatch, tmp_path):
    (project / place).mkdir(parents=True, exist_ok=True)
    copy = shutil.copy(RECIPE, project / place)
    monkeypatch.chdir(tmp_path)
    assert files_used(copy) == files_in(project)


def test_the_recipe_finds_files_that_lie_in_its_own_folder(project, tmp_path, monkeypatch):
    flat = tmp_path.resolve() / "x/y/flat"
    flat.mkdir(parents=True)
    for path in (*files_in(project), project / RECIPE):
        path.rename(flat / path.name)
    assert files_used(flat / "recipe.yaml") == [flat / path.name for path in files_in(project)]


@pytest.mark.parametrize(("key", "name"), CHANGES.items())
def test_a_missing_file_is_named_and_may_be_given_from_elsewhere(key, name, project):
    elsewhere = (project / name).rename(project.parent / f"renamed{Path(name).suffix}")
    [mistake] = verdict_of(RECIPE, NO_TASKS).mistakes
    assert f"there is none at {project / name}" in mistake.message
    assert f"{key}=PATH" in mistake.fix
    assert elsewhere in files_used(RECIPE, f"{key}={elsewhere}")


@pytest.mark.parametrize(("key", "name"), CHANGES.items())
def test_other_content_is_refused_unless_it_is_chosen(key, name, project, cli):
    change(project / name)
    done = cli(f"recipe={RECIPE}", "gpu=mi300x", NO_TASKS, "output_dir=again")
    assert (done.code, "its digest differs" in done.err, Path("again").exists()) == (2, True, False)

    chosen = verdict_of(RECIPE, NO_TASKS, f"{key}={name}")
    assert not chosen.reasons
    assert [warning for warning in chosen.warnings if f"{project / name} is not the" in warning]
    assert files_used(RECIPE, "recipe.digests=null") == files_in(project)
    section, _, inner = key.removeprefix("recipe.").rpartition(".")
    own = {section: {inner: name}} if section else {inner: name}
    Path("mine.yaml").write_text(yaml.safe_dump({"extends": RECIPE, **own}))
    assert files_used("mine.yaml") == files_in(project)


def test_a_file_is_not_taken_for_its_name_alone_in_silence(project):
    Path("data/chat.jsonl").rename("models/chat.jsonl")
    change(project / "models/chat.jsonl")
    verdict = verdict_of(RECIPE, NO_TASKS, "recipe.digests=null")
    assert verdict.reasons or verdict.plan.recipe.calibration.dataset == str(project / "data/chat.jsonl")

    Path("models").rename("trained")
    Path("outputs/tuned").mkdir()
    Path("tuned").write_text("A note.")
    text = "recipe.calibration.dataset=trained/chat.jsonl"
    for words, warnings in (([], 0), (["recipe.digests=null"], 1)):
        verdict = verdict_of(RECIPE, NO_TASKS, text, *words)
        assert (verdict.reasons, verdict.plan.recipe.model) == ([], str(project / "trained/tuned"))
        assert text_of(verdict.warnings).count("for its name alone") == warnings


def test_the_first_lines_settings_are_asked_for_and_never_applied(project):
    recipe = Path(RECIPE)
    recipe.write_text(recipe.read_text().replace("engine=vllm", "engine=sglang tp=2 workers=2 allow_emulated=true"))
    Path("mine.yaml").write_text(f"extends: {RECIPE}")
    for name in (RECIPE, "mine.yaml"):
        verdict = verdict_of(name, NO_TASKS, "tp=1")
        assert "made with engine=sglang workers=2 allow_emulated=true," in text_of(verdict.warnings)
        assert (verdict.plan.request.engine, verdict.plan.request.allow_emulated) == ("vllm", False)
    chosen = ["engine=vllm", "tp=2", "workers=1", "allow_emulated=true"]
    assert request_from([f"recipe={RECIPE}", "gpu=mi300x", *chosen]).warnings == ()


@given(st.lists(st.text("ab é", max_size=4), max_size=6), st.booleans(), st.integers(1, 5))
def test_a_bom_and_line_endings_do_not_count(monkeypatch, tmp_path_factory, lines, has_bom, chunk_bytes):
    monkeypatch.setattr(digests, "_CHUNK_BYTES", chunk_bytes)
    folder = tmp_path_factory.mktemp("texts")
    contents = ["\n".join(lines), "\ufeff" * has_bom + "\r\n".join(lines), "\n".join([*lines, "more"])]
    found = []
    for number, content in enumerate(contents):
        (folder / f"{number}.txt").write_bytes(content.encode())
        found.append(digests.content_digest(folder / f"{number}.txt"))
    assert found[0] == found[1] != found[2]


def test_an_own_task_must_be_given_and_be_the_same(project):
    assert "author's own task pick" in text_of(verdict_of(RECIPE).mistakes)
    Path("tasks/another.yaml").write_text("task: another")
    assert not verdict_of(RECIPE, "task_dir=tasks").reasons
    change(project / "tasks/rows.jsonl")
    assert "its settings, code or data differ" in text_of(verdict_of(RECIPE, "task_dir=tasks").mistakes)
    assert not verdict_of(RECIPE, "task_dir=tasks", "recipe.evaluation.tasks=[pick]").reasons


def test_a_sweep_finds_scores_outdated_once_the_rows_change(project):
    request = request_from([f"recipe={RECIPE}", "gpu=mi300x", "task_dir=tasks"])
    run = SimpleNamespace(request=request, folder=RunFolder(project / "outputs/run"))
    assert not _has_outdated_scores(run)
    change(project / "tasks/rows.jsonl")
    assert _has_outdated_scores(run)


@pytest.mark.parametrize("file", ["mine.yaml", "_common", "rows/a.jsonl", "utils.py"])
def test_a_tasks_digest_covers_each_of_its_files_and_not_its_place(file):
    files = {
        "mine.yaml": "task: mine\ntag: [ours]\ninclude: _common\nprocess_docs: !function utils.clean\n",
        "_common": "dataset_path: json\ndataset_kwargs: {data_files: {test: 'rows/*.jsonl'}}\n",
        "all.yaml": "group: all\ntask: [{task: mine}, gsm8k]\n",
        "rows/a.jsonl": "{}\n",
        "utils.py": "open('ran', 'w')\n",
    }
    Path("first/rows").mkdir(parents=True)
    for name, content in files.items():
        Path("first", name).write_text(content)
    names = ["mine", "ours", "all", "gsm8k"]
    before = task_digests(Path("first").resolve(), names)
    moved = Path("first").rename("second").resolve()
    assert (list(before), task_digests(moved, names)) == (names[:3], before)
    (moved / file).write_text(files[file] + "num_fewshot: 1\n")
    assert set(task_digests(moved, names).values()).isdisjoint(before.values())
    assert not Path("ran").exists()


def test_a_later_evaluation_adds_to_the_recipe_of_a_moved_run(project, cli):
    before = saved()
    Path("outputs/run").rename("run")
    Path("data/chat.jsonl").unlink()
    words = ["recipe.evaluation.tasks=[read]", "recipe.evaluation.limit=2", "recipe.evaluation.text=null"]
    done = cli("evaluate", "run", "task_dir=tasks", *words)
    assert done.code == 0, done.err
    assert "The scores of pick were measured with limit=4" in done.err
    after = saved("run")
    assert after["evaluation"]["tasks"] == list(after["digests"].pop("tasks")) == ["pick", "read"]
    del before["digests"]["tasks"]
    assert (after["digests"], after["evaluation"]["text"]) == (before["digests"], "../data/held_out.jsonl")
    assert "- pick\n  - read" in Path("run/model/README.md").read_text()

    change(project / "data/held_out.jsonl")
    done = cli("evaluate", "run", NO_TASKS)
    assert (done.code, "held_out.jsonl has changed" in done.err) == (0, True)
    assert saved("run")["evaluation"]["tasks"] == ["pick", "read"]
    assert saved("run")["digests"]["evaluation"] != before["digests"]["evaluation"]
    assert "task_dir=../tasks\n" in Path("run/recipe.yaml").read_text()


def test_no_file_of_the_export_has_a_path_and_it_still_verifies(made_project, cli):
    export = made_project / "outputs/run/model"
    files = bytes_in(export)
    assert [name for name, content in files.items() if bytes(made_project.parent) in content] == []
    assert files["README.source.md"] == b"---\nbase_model: base\n---\nPOST to /v1/chat/completions.\n"
    card = files["README.md"].decode()
    assert "\n/r/models in FP8, with q/k/v\n" in card
    assert "description: /r/models in FP8, with q/k/v\n" in card
    assert "VLLM_ROCM_USE_AITER=1 vllm serve . --kv-cache-dtype fp8 --attention-backend TRITON_ATTN\n" in card
    assert cli("verify", export, "--source", made_project / "models/tuned").code == 0


def test_any_other_change_to_a_cleaned_file_is_a_fault(project, cli):
    edit_json(Path("outputs/run/model/tokenizer_config.json"), lambda config: config.update(model_max_length=7))
    done = cli("verify", "outputs/run", "--source", "models/tuned", "--json")
    assert [fault["where"] for fault in json.loads(done.out)["faults"]] == ["tokenizer_config.json"]
