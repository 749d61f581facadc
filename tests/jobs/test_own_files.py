"""A job changes only the files that it has written, and reads one version of the others."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from adapters import save_adapter
from helpers import bytes_in, command, edit_tensors

from hyperquant.formats.one_pass import OnePass

pytestmark = pytest.mark.slow
JOB = ["recipe=ptpc_fp8", "gpu=mi355x", "recipe.evaluation.samples=2", "recipe.evaluation.seq_len=32"]
ADDED = "\n## Intended use\n\nOnly for the mill's own staff.\n"


def base_of_an_adapter(model):
    return f"model={save_adapter(Path('adapter'), shutil.copytree(model, Path('model').resolve()))}"


def target_of_links(model):
    Path("links").mkdir()
    for file in shutil.copytree(model, Path("model").resolve()).iterdir():
        Path("links", file.name).symlink_to(file)
    return "model=links"


def users_file(name):
    def write(model):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("mine")
        return f"model={model}"

    return write


@pytest.mark.parametrize(
    "arrange", [base_of_an_adapter, target_of_links, *map(users_file, ("model/a.jsonl", "recipe.yaml", "report.html"))]
)
def test_overwrite_refuses_to_replace_what_no_job_wrote(arrange, model, cli):
    source = arrange(model())
    before = bytes_in(".")
    done = cli(*JOB, source, "output_dir=.", "overwrite=true")
    assert (done.code, "output_dir" in done.err, bytes_in(".") == before) == (2, True, True)


def test_overwrite_replaces_a_run_but_not_a_file_that_was_put_into_its_model(model, cli):
    words = [*JOB, f"model={model()}", "output_dir=run", "overwrite=true"]
    assert cli(*words).code == 0
    Path("run/notes.txt").write_text("beside the run")
    for name in ("model/calibration.jsonl", "scores.json"):
        Path("run", name).write_text("in a run's place")
        assert name in cli(*words, "recipe.scheme=ptpc_int8").err
        Path("run", name).unlink()
    assert cli(*words, "recipe.scheme=ptpc_int8").code == 0
    assert Path("run/notes.txt").read_text() == "beside the run"


@pytest.mark.parametrize("changed", ["adapter", "base"])
def test_a_source_that_is_saved_again_during_the_job_fails_it(changed, model, text, cli, monkeypatch):
    base = shutil.copytree(model(num_hidden_layers=3), Path("base").resolve())
    save_adapter(Path("adapter"), base)
    save, is_saved_again = OnePass._save, []

    def save_and_train_on(*arguments, **options):
        save(*arguments, **options)
        if not is_saved_again:
            is_saved_again.append(True)
            if changed == "adapter":
                save_adapter(Path("adapter"), base, seed=1)
            else:
                edit_tensors(base, lambda tensors: tensors["model.layers.2.mlp.up_proj.weight"].mul_(2))

    monkeypatch.setattr(OnePass, "_save", save_and_train_on)
    done = cli("recipe=int4_gptq", "gpu=mi355x", "model=adapter", *text, "output_dir=run")
    assert (done.code, "changed" in done.err, Path("run/model").exists()) == (3, True, False), done.err


@pytest.mark.parametrize("again", ["evaluate", "overwrite"])
def test_only_our_own_sections_of_a_card_are_rewritten(again, model, cli):
    words = [*JOB, f"model={model()}", "output_dir=run"]
    cli(*words)
    card = Path("run/model/README.md")
    edited = card.read_text().replace("---\n", "---\nlicense: other\n", 1).replace("tags:\n", "tags:\n- mill\n")
    card.write_text(
        edited.replace(
            "<!-- hyperquant rewrites this section: results", f"{ADDED}\n<!-- hyperquant rewrites this section: results"
        )
        + ADDED
    )
    repeat = ["evaluate", "run"] if again == "evaluate" else [*words, "overwrite=true"]
    assert cli(*repeat, "recipe.evaluation.samples=3").code == 0
    tokens = json.loads(Path("run/result.json").read_text())["fidelity"]["tokens"]
    assert (card.read_text().count(ADDED), card.read_text().count("## Results")) == (2, 1)
    assert (
        all(own in card.read_text() for own in ("license: other", "- mill")),
        f"Measured on {tokens} tokens" in card.read_text(),
    ) == (True, True)


def test_a_finished_job_that_is_run_again_gives_its_result_and_does_nothing(model, cli):
    words = [*JOB, f"model={model()}", "output_dir=run", "--json"]
    first = cli(*words)
    before = bytes_in("run")
    again = cli(*words)
    assert (again.code, json.loads(again.out), bytes_in("run")) == (0, json.loads(first.out), before)
    assert cli(*words, "recipe.scheme=ptpc_int8").code == 2


def test_a_disk_that_refuses_chmod_and_links_takes_a_job(model, cli, monkeypatch):
    def refuse(*_arguments, **_options):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    for name in ("chmod", "fchmod", "link"):
        monkeypatch.setattr(os, name, refuse)
    assert cli(*JOB, f"model={model()}", "output_dir=run").code == 0


@pytest.mark.long
def test_a_home_that_cannot_be_written_takes_a_job(model, task_dir):
    # Nobody can write below a file, not even root.
    Path("file").touch()
    Path("temporary").mkdir()
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("HYPERQUANT", "HF_", "XDG_"))}
    variables = kept | {"HOME": str(Path("file/home").absolute()), "TMPDIR": str(Path("temporary").absolute())}
    tasks = [f"task_dir={task_dir}", "recipe.evaluation.tasks=[read]", "recipe.evaluation.limit=2"]
    done = command(*JOB, f"model={model()}", *tasks, env=variables)
    assert done.returncode == 0, done.stderr
