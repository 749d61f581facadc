"""A fine-tune's recipe covers the adapter and its base, though the adapter names its base by an absolute path."""

import shutil
from pathlib import Path

import pytest
import yaml
from adapters import save_adapter
from helpers import bytes_in, edit_tensors, text_of

from hyperquant.config.compose import request_from
from hyperquant.jobs.planner import judge

pytestmark = pytest.mark.slow


def verdict_of(*words):
    return judge(request_from([*words, "gpu=mi300x"]))


def test_a_local_fine_tune_is_repeated_in_another_folder(model, hub, cli, tmp_path, monkeypatch):
    base = Path(shutil.copytree(model(), tmp_path / "author/base"))
    save_adapter(tmp_path / "author/adapter", base)
    job = ["gpu=mi300x", "recipe.evaluation.text=null"]
    assert cli("recipe=ptpc_fp8", *job, "model=author/adapter", "output_dir=author/run").code == 0
    assert cli("push", "author/run", "team/tuned").code == 0
    assert not any(bytes(tmp_path.parent) in content for content in hub.files_of("team/tuned").values())
    monkeypatch.chdir(Path("author").rename("colleague"))

    again = cli("recipe=hf://team/tuned", *job, "output_dir=again")
    assert again.code == 0, again.err
    assert bytes_in("again/model") == bytes_in("run/model")
    assert yaml.safe_load(Path("again/recipe.yaml").read_text())["base_model"] == "../base"

    Path("adapter").rename("renamed")
    copied = verdict_of("recipe=run/recipe.yaml", "model=renamed")
    assert (copied.reasons, copied.warnings, copied.plan.recipe.base_model) == ([], [], str(Path("base").resolve()))
    other = verdict_of("recipe=run/recipe.yaml", "model=base")
    assert (other.reasons, other.plan.recipe.base_model) == ([], None)
    edit_tensors("base", lambda tensors: tensors["model.norm.weight"].mul_(2))
    assert "is not the base model" in text_of(verdict_of("recipe=run/recipe.yaml", "model=renamed").mistakes)
    assert not verdict_of("recipe=run/recipe.yaml", "model=renamed", "recipe.base_model=base").reasons


def test_a_strangers_adapter_does_not_choose_a_local_base(model, hub):
    files = bytes_in(save_adapter(Path("adapter"), model()))
    hub.publish("stranger/adapter", files | {"recipe.yaml": b"scheme: ptpc_fp8\nmodel: stranger/adapter"})
    assert "with no digest" in text_of(verdict_of("recipe=hf://stranger/adapter").mistakes)
    assert not verdict_of("recipe=hf://stranger/adapter", f"recipe.base_model={model()}").reasons
