"""A task's data is found beside its YAML, and the shipped example is such a task."""

import json
import zipfile
from pathlib import Path

import pytest
import yaml

from hyperquant import RequestError
from hyperquant.config.compose import request_from
from hyperquant.evaluate.tasks import _manager, load_tasks
from hyperquant.planning.own_tasks import task_digests, with_full_paths

pytestmark = pytest.mark.slow
FOLDER = Path("tasks")
TASK = {"dataset_path": "json", "test_split": "train", "doc_to_text": "text", "doc_to_target": "text"}


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data))


def with_files(files):
    return TASK | {"dataset_kwargs": {"data_files": files}}


def texts(name="mine", folder=FOLDER):
    request = request_from(["recipe=fp8", "gpu=t4", f"task_dir={folder}", f"recipe.evaluation.tasks={name}"])
    [task] = load_tasks(request).tasks.values()
    return [row["text"] for row in task.eval_docs]


@pytest.mark.parametrize(
    "keys",
    [
        with_files("data/rows.jsonl"),
        with_files(["./data/rows.jsonl"]),
        with_files({"train": "../mine/data/rows.jsonl"}),
        with_files({"train": ["**/r*.jsonl"]}),
        with_files([{"split": "train", "path": "data/rows.jsonl"}]),
        with_files("zip://rows.jsonl::rows.zip"),
        TASK | {"dataset_kwargs": {"data_dir": "data", "data_files": "rows.jsonl"}},
        TASK | {"dataset_path": "./data"},
    ],
)
def test_each_spelling_is_found_beside_the_yaml_and_not_in_the_working_folder(keys):
    write(FOLDER / "mine/task.yaml", keys | {"task": "mine"})
    write(FOLDER / "mine/data/rows.jsonl", {"text": "beside"})
    with zipfile.ZipFile(FOLDER / "mine/rows.zip", "w") as archive:
        archive.write(FOLDER / "mine/data/rows.jsonl", "rows.jsonl")
    write(Path("data/rows.jsonl"), {"text": "here"})
    assert texts() == ["beside"]

    before = task_digests(FOLDER.absolute(), ["mine"])
    write(Path("data/rows.jsonl"), {"text": "never read"})
    moved = FOLDER.rename("moved [1]").absolute()
    assert task_digests(moved, ["mine"]) == before
    for file in ("data/rows.jsonl", "rows.zip"):
        write(moved / "mine" / file, {"text": "another row"})
    assert task_digests(moved, ["mine"]) != before


def test_a_cached_score_does_not_outlive_a_changed_date():
    write(FOLDER / "task.yaml", with_files("rows.jsonl") | {"task": "mine"})
    request = request_from(["recipe=fp8", "gpu=t4", f"task_dir={FOLDER}", "recipe.evaluation.tasks=mine"])
    keys = set()
    for day in ("2024-01-01", "2024-01-02"):
        write(FOLDER / "rows.jsonl", {"text": "When?", "answer": day})
        keys.add(load_tasks(request).key("mine", request.recipe.evaluation))
    assert len(keys) == 2


def test_the_folders_name_is_no_pattern():
    write(Path("tasks [v2]/task.yaml"), with_files("rows.jsonl") | {"task": "mine"})
    write(Path("tasks [v2]/rows.jsonl"), {"text": "beside"})
    assert texts(folder="tasks [v2]") == ["beside"]


def test_a_task_that_relies_on_the_working_folder_keeps_working():
    write(FOLDER / "task.yaml", with_files("tasks/rows.jsonl") | {"task": "mine"})
    write(FOLDER / "rows.jsonl", {"text": "from here"})
    assert texts() == ["from here"]
    (FOLDER / "rows.jsonl").unlink()
    with pytest.raises(RequestError, match=r"rows\.jsonl"):
        texts()


def test_files_are_found_beside_an_included_yaml():
    write(FOLDER / "common/_base", with_files("rows.jsonl"))
    write(FOLDER / "common/rows.jsonl", {"text": "common"})
    write(FOLDER / "mine/task.yaml", {"task": "mine", "include": "../common/_base"})
    assert texts() == ["common"]
    write(FOLDER / "mine/rows.jsonl", {"text": "its own"})
    assert texts() == ["its own"]
    before = task_digests(FOLDER.absolute(), ["mine"])
    write(FOLDER / "common/rows.jsonl", {"text": "never read"})
    assert task_digests(FOLDER.absolute(), ["mine"]) == before
    write(FOLDER / "mine/rows.jsonl", {"text": "another row"})
    assert task_digests(FOLDER.absolute(), ["mine"]) != before


def test_files_are_found_beside_a_group_that_defines_its_tasks():
    write(FOLDER / "group.yaml", {"group": "ours", "task": [with_files("rows.jsonl") | {"task": "inner"}]})
    write(FOLDER / "rows.jsonl", {"text": "beside"})
    manager = _manager((), FOLDER.absolute())
    [task] = manager.load(["ours"])["tasks"].values()
    assert task.eval_docs[0]["text"] == "beside"


def test_paths_inside_a_data_set_on_the_hub_are_left_alone():
    write(FOLDER / "rows.jsonl", {"text": "beside"})
    write(FOLDER / "squad/other.yaml", {"task": "other"})
    config = with_files("rows.jsonl") | {"dataset_path": "squad"}
    assert with_full_paths(config, [FOLDER.absolute()], None) == config


def test_the_example_gates_a_job_from_another_folder(model, text, cli):
    assert cli("example", "far/away").code == 0
    words = ["task_dir=far/away", "recipe.evaluation.tasks=tickets", "recipe.evaluation.limit=8"]
    done = cli("recipe=ptpc_int8", "gpu=mi300x", f"model={model()}", *text, *words, "--json")
    [row] = json.loads(done.out)["recovery"]
    assert (row["task"], row["metric"], row["samples"], row["gated"]) == ("tickets", "acc", 8, True)

    rows = Path("far/away/tickets.jsonl")
    topics = yaml.safe_load(Path("far/away/tickets.yaml").read_text())["doc_to_choice"]
    assert {json.loads(line)["topic"] for line in rows.read_text().splitlines()} == set(topics)
    rows.write_text("edited")
    assert cli("example", "far/away").code == 2
    assert rows.read_text() == "edited"
