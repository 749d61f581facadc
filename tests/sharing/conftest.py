import json
import shutil
from pathlib import Path

import local_hub
import pytest
import tiny
from helpers import edit_json
from own_tasks import write_tasks

import hyperquant

SECRET = "the mill owes the baker nine sacks"


@pytest.fixture(scope="session")
def made_project(model, tmp_path_factory):
    """A project as a fine-tuner leaves it, with paths in the model's files, and a finished run in outputs/run."""
    project = tmp_path_factory.mktemp("author").resolve() / "project"
    source = Path(shutil.copytree(model(), project / "models/tuned"))
    edit_json(source / "config.json", lambda config: config.update(_name_or_path=f"{project}/checkpoint-500"))
    paths = {"name_or_path": str(source), "special_tokens_map_file": f"{project}/base/special_tokens_map.json"}
    edit_json(source / "tokenizer_config.json", lambda config: config.update(paths))
    (source / "README.md").write_text(f"---\nbase_model: {project}/base\n---\nPOST to /v1/chat/completions.\n")
    (project / "data").mkdir()
    for seed, name in enumerate(("chat", "held_out")):
        rows = [json.dumps({"text": f"{SECRET} {sentence}"}) + "\n" for sentence in tiny.sentences(4, seed)]
        (project / f"data/{name}.jsonl").write_text("".join(rows))
    words = [
        f"recipe.calibration.dataset={project}/data/chat.jsonl",
        f"recipe.evaluation.text={project}/data/held_out.jsonl",
        "recipe.description=/r/models in FP8, with q/k/v",
        "recipe.attention=fp8",
        f"task_dir={write_tasks(project / 'tasks')}",
        "recipe.evaluation.tasks=[pick]",
        "recipe.evaluation.limit=4",
        "recipe.evaluation.max_gap=null",
    ]
    hyperquant.run("fp8", "mi300x", model=source, output_dir=project / "outputs/run", overrides=words)
    return project


@pytest.fixture
def project(made_project, tmp_path, monkeypatch):
    """That project, as if it had been made in the test's folder. It is the working folder."""
    folder = Path(shutil.copytree(made_project, tmp_path.resolve() / "project"))
    for file in (folder / "outputs/run/result.json", *folder.glob("tasks/*.yaml")):
        file.write_text(file.read_text().replace(str(made_project), str(folder)))
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with local_hub.serving(monkeypatch, tmp_path / "caches") as served:
        yield served
