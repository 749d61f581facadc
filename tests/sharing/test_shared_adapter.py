"""A fine-tune's recipe covers the adapter and its base, though the adapter names its base by an absolute path."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from adapters import save_adapter, set_options
from helpers import bytes_in, edit_tensors, text_of

import hyperquant
from hyperquant.config.compose import request_from
from hyperquant.formats.kept_files import cleaned
from hyperquant.jobs.planner import judge
from hyperquant.jobs.worker import _obstacle
from hyperquant.model.locate import open_model, with_weights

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


@pytest.fixture(scope="module")
def made_with_another_base(model, tmp_path_factory):
    """A run that merged the adapter `ad` into `chosen`, though the adapter names another base."""
    folder = tmp_path_factory.mktemp("bases").resolve()
    chosen = Path(shutil.copytree(model(seed=1), folder / "chosen"))
    terms = "license: apache-2.0\nlicense_link: LICENSE\nextra_gated_prompt: Hello\nlanguage: en"
    (chosen / "README.md").write_text(f"---\n{terms}\n---\nFrom {folder}/data.jsonl")
    adapter = save_adapter(folder / "ad", model())
    terms = f"license: cc-by-nc-4.0\nextra_gated_prompt: Research only\ntags: ['base_model:adapter:{chosen}']"
    (adapter / "README.md").write_text(f"---\n{terms}\n---\n")
    words = [f"recipe.base_model={chosen}", "recipe.evaluation.text=null"]
    hyperquant.run("ptpc_fp8", "mi300x", model=adapter, output_dir=folder / "run", overrides=words)
    return folder


@pytest.mark.parametrize("way", ["command", "no digests", "extends"])
def test_a_recipes_base_holds_for_its_adapter_and_is_never_dropped_in_silence(way, made_with_another_base, model):
    shutil.copytree(made_with_another_base, ".", dirs_exist_ok=True)
    shutil.copytree("ad", "copy")
    set_options(Path("ad"), lora_alpha=3)  # As if it were trained again.
    shutil.copytree("ad", "other")
    Path("team.yaml").write_text("extends: ptpc_fp8\nbase_model: ./chosen")

    def used(recipe, adapter):
        words = [f"recipe={recipe}", f"model={adapter}"]
        if way == "no digests":
            words.append("recipe.digests=null")
        if way == "extends":
            Path("mine.yaml").write_text(f"extends: {recipe}\nmodel: {adapter}")
            words = ["recipe=mine.yaml"]
        verdict = verdict_of(*words)
        assert not verdict.reasons
        base = verdict.plan.recipe.base_model
        return base, f"is merged into {base}, which it names itself" in text_of(verdict.warnings)

    kept = (str(Path("chosen").resolve()), False)
    for adapter in ("./ad", "./copy"):
        assert used("run/recipe.yaml", adapter) == kept
    assert used("team.yaml", "./other") == kept
    assert used("run/recipe.yaml", "./other") == (str(model()), True)


def test_the_card_has_the_adapters_terms_and_names_both_licences(made_with_another_base):
    files = bytes_in(made_with_another_base / "run/model")
    _, front_matter, text = files["README.md"].decode().split("---\n", 2)
    metadata = yaml.safe_load(front_matter)
    del metadata["tags"]
    assert metadata == {"license": "cc-by-nc-4.0", "extra_gated_prompt": "Research only", "language": "en"}
    assert "the adapter's licence (cc-by-nc-4.0) and the base's licence (apache-2.0)" in text.replace("\\", "")
    assert not any(bytes(made_with_another_base) in content for content in files.values())


def test_a_local_bases_card_is_cleaned_though_the_adapter_is_on_the_hub(made_with_another_base, hub):
    hub.publish("team/ad", bytes_in(made_with_another_base / "ad"))
    source = with_weights(open_model("team/ad", base_model=str(made_with_another_base / "chosen")))
    assert cleaned(source, "README.md").endswith(b"From data.jsonl")


def test_verify_takes_a_base(made_with_another_base, model):
    run, adapter, chosen = (made_with_another_base / name for name in ("run", "ad", "chosen"))
    assert hyperquant.verify(run, adapter, base_model=chosen).ok
    assert not hyperquant.verify(run, recipe=run / "recipe.yaml", base_model=model()).ok


@pytest.mark.parametrize("unseen", ["ad", "chosen"])
def test_a_worker_must_see_both_adapter_and_base(unseen, made_with_another_base):
    shutil.copytree(made_with_another_base, ".", dirs_exist_ok=True)
    task = SimpleNamespace(plan=verdict_of("recipe=run/recipe.yaml").plan, scratch=Path.cwd(), on_gpus=False)
    Path(unseen).rename("elsewhere")
    assert f"does not see {Path(unseen).resolve()}" in _obstacle(task, SimpleNamespace(rank=1)).message
