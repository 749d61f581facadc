"""What a sweep does before it launches any job."""

import json
from pathlib import Path

import pytest
from helpers import edit_json
from tiny_families import save_family

from hyperquant.cli import main
from hyperquant.jobs.sweep import launch
from hyperquant.planning import source

pytestmark = pytest.mark.slow


@pytest.fixture
def launched(monkeypatch):
    """The names of the launched jobs. They run in this process, which has imported torch already."""
    names = []

    def run_here(_launcher, children):
        names.extend(child.name for child in children)
        return [main(child.words) for child in children]

    monkeypatch.setattr(launch.Launcher, "launch", run_here)
    return names


def test_a_model_is_opened_once_and_its_layers_are_chosen_once_for_each_recipe(model, cli, monkeypatch):
    calls = []
    for name in ("open_source", "select"):
        real = getattr(source, name)
        monkeypatch.setattr(source, name, lambda *args, name=name, real=real: calls.append(name) or real(*args))
    done = cli("-m", "recipe=mxfp4,mxfp4_fp8", "gpu=mi300x,mi325x", f"model={model()},{model('qwen2')}")
    assert done.code == 0, done.err
    assert (calls.count("open_source"), calls.count("select")) == (2, 4)


def test_an_export_of_version_0_2_that_the_engine_would_misread_is_not_reused(cli, launched, tmp_path):
    granite = save_family(tmp_path / "granite", "granitemoehybrid")
    words = ["-m", "recipe=ptpc_fp8", "gpu=mi300x,mi355x", f"model={granite}", "recipe.exclude_layers=[*mamba*]"]
    words += ["recipe.evaluation.text=null", "output_dir=sweep"]
    assert cli(*words).code == 0
    configs = sorted(Path("sweep").glob("*/model/config.json"))
    sound = configs[0].read_text()
    for config in configs:
        edit_json(config.parent.parent / "result.json", lambda result: result.pop("export_checksums"))
    assert (cli(*words).code, len(launched)) == (0, 1)

    faulty = json.loads(sound)
    declared = faulty["quantization_config"]
    declared["exclude"] = [name for name in declared["exclude"] if ".mixer." not in name]
    for config in configs:
        config.write_text(json.dumps(faulty))
    refused = cli(*words)
    assert (refused.code, len(launched)) == (2, 1)
    assert "mixer.in_proj" in refused.err
    assert "overwrite=true" in refused.err

    assert (cli(*words, "overwrite=true").code, len(launched)) == (0, 2)
    assert [config.read_text() for config in configs] == [sound, sound]
