"""A run folder, a sweep folder and a recipe from commit 6abcc39 still open."""

import json

import pytest
import torch
from helpers import result_in, tensors_in


@pytest.fixture
def stored(stored):
    return stored.with_name("example-0.3")


def test_compare_gives_the_stored_figures(home, cli):
    rows = json.loads(cli("compare", "run", "sweep", "--json").out)
    assert sorted(row["status"] for row in rows) == ["done", "done", "done", "skipped"]
    assert rows[0]["kl"] == result_in(home / "run")["fidelity"]["kl"]
    assert "</html>" in cli("compare", "run", "sweep", "--format", "html").out


@pytest.mark.slow
def test_every_stored_model_verifies(home, cli):
    for export in home.glob("**/model"):
        done = cli("verify", export.parent, "--source", "source", "--gpu", "mi355x")
        assert done.code == 0, done.out + done.err


@pytest.mark.slow
def test_evaluate_keeps_the_model_and_what_the_user_added_to_its_card(home, cli):
    before = result_in(home / "run")
    weights = {file: file.read_bytes() for file in home.glob("run/model/*.safetensors")}
    card = home / "run/model/README.md"
    card.write_text(card.read_text().replace("## Recipe", "Ask the miller first.\n\n## Recipe") + "\n## Ours\n")

    done = cli("evaluate", "run", "task_dir=tasks")

    assert done.code == 0, done.err
    assert result_in(home / "run")["fidelity"]["kl"] == pytest.approx(before["fidelity"]["kl"], rel=0.25)
    assert {file: file.read_bytes() for file in weights} == weights
    for part in ("## Serving", "## Results", "Ask the miller first.", "## Recipe", "## Ours", "This is "):
        assert card.read_text().count(part) == 1, part


@pytest.mark.slow
def test_a_runs_recipe_gives_the_same_bytes_but_for_what_the_changelog_names(home, cli):
    done = cli("recipe=run/recipe.yaml", "gpu=mi355x", "task_dir=tasks", "output_dir=again")
    assert done.code == 0, done.err
    new, old = tensors_in("again/model"), tensors_in("run/model")
    assert new.keys() == old.keys()
    changed = {
        name for name in old if not torch.equal(*(each[name].flatten().view(torch.uint8) for each in (new, old)))
    }
    assert {name.split(".")[-2] for name in changed} <= {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}
    assert not [name for name in changed if name.endswith("input_scale")]


@pytest.mark.slow
def test_a_stored_run_can_be_overwritten(home, cli):
    done = cli(
        "recipe=mine/ours.yaml", "gpu=mi355x", "model=source", "task_dir=tasks", "output_dir=run", "overwrite=true"
    )
    assert (done.code, result_in(home / "run")["scheme"]) == (0, "ptpc_fp8"), done.err
