"""`hyperquant push` and recipe=hf://, with the real client and a stand-in for the hub."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from filelock import FileLock
from helpers import bytes_in, edit_json, text_of

from hyperquant import RequestError
from hyperquant.config.compose import request_from
from hyperquant.config.digests import content_digest
from hyperquant.jobs.planner import judge
from hyperquant.jobs.push import _names_folder

RUN = "outputs/run"
REPO = "team/tuned-1.5-fp8"


def set_result(**fields):
    edit_json(Path(RUN, "result.json"), lambda result: result.update(fields))


def verdict_of(hub, recipe, *words):
    hub.publish("stranger/model", {"recipe.yaml": yaml.safe_dump({"scheme": "fp8"} | recipe).encode()})
    return judge(request_from(["recipe=hf://stranger/model", "gpu=mi300x", *words]))


@pytest.mark.slow
def test_a_pushed_run_is_private_holds_nothing_local_and_is_repeated_elsewhere(
    project, made_project, hub, cli, monkeypatch, tmp_path
):
    export = bytes_in(f"{RUN}/model")
    Path(RUN, "model/notes.jsonl").write_text("mine")
    with Path(RUN, "model/README.md").open("a") as card:
        card.write("\nAsk the team before you use it.\n")
    done = cli("push", RUN, REPO)
    assert (done.code, hub.private, "notes.jsonl" in done.err) == (0, {REPO}, True), done.err
    files = dict(hub.files_of(REPO))
    assert files.keys() == export.keys() | {"recipe.yaml", ".gitattributes"}
    assert [name for name in export if files[name] != export[name]] == ["README.md"]
    assert f"vllm serve {REPO} --kv-cache-dtype fp8".encode() in files["README.md"]
    assert f"hyperquant recipe=hf://{REPO} gpu=mi300x engine=vllm task_dir=./tasks\n".encode() in files["README.md"]
    assert files["README.md"].endswith(b"before you use it.\n")
    first_row = json.loads(Path("data/chat.jsonl").read_text().splitlines()[0])["text"]
    for private in (first_row[:20], str(project.parent), str(made_project.parent)):
        assert [name for name, content in files.items() if private.encode() in content] == []
    assert b"../" not in files["recipe.yaml"] + files["README.md"]

    theirs = tmp_path / "colleague"
    for folder in ("data", "models", "tasks"):
        shutil.copytree(folder, theirs / folder)
    monkeypatch.chdir(theirs)
    address = done.out.split()[-1]
    hub.publish(REPO, {"recipe.yaml": b"scheme: int8"})
    again = cli(address, "gpu=mi300x", "task_dir=tasks", "output_dir=again")
    assert again.code == 0, again.err
    assert bytes_in("again/model") == export
    result = json.loads(Path("again/result.json").read_text())
    assert (result["recipe"], result["model"]) == ("tuned-1.5-fp8", "tuned")


UNFIT = {
    "changed after it was verified": lambda: edit_json(Path(RUN, "model/config.json"), lambda c: c.update(a=1)),
    "00001-of-00003.safetensors changed": lambda: Path(RUN, "model/model-00001-of-00003.safetensors").unlink(),
    "model.safetensors changed": lambda: Path(RUN, "model/model.safetensors").write_text("another model"),
    "no verified model": lambda: set_result(status="failed", model_path=None),
    "evaluation failed": lambda: set_result(status="failed"),
    "was skipped": lambda: set_result(status="skipped"),
    "no checksums": lambda: set_result(export_checksums={}),
    "--allow-missed-gate": lambda: set_result(status="gate_missed", error="pick acc keeps 50%."),
    "a path of this machine": lambda: Path(RUN, "model/NOTICE").write_text(f"Trained in {Path.cwd()}."),
    "calibrated or evaluated on": lambda: shutil.copy("data/chat.jsonl", f"{RUN}/model/terms.txt"),
    "no readable result.json": lambda: Path(RUN, "result.json").unlink(),
}


@pytest.mark.slow
@pytest.mark.parametrize("reason", UNFIT)
def test_a_run_that_is_not_fit_never_reaches_the_hub(reason, project, hub, cli):
    UNFIT[reason]()
    done = cli("push", RUN, REPO, "--public", "--overwrite")
    assert (done.code, reason in done.err, hub.requests) == (2, True, []), done.err


@pytest.mark.parametrize(
    ("content", "is_named"),
    [
        (b"Trained in /models/llama3.", True),
        (b'"file:///models/llama3/x"', True),
        (rb'"one\n/models/llama3"', True),
        (b"\0A/models/llama3B", True),
        (b"https://example.org/models/llama3/license", False),
        (b"\0https://example.org/models/llama3/license", False),
        (b"docs/models/llama3 /models/llama3.1 /models/llama3-8b", False),
    ],
)
def test_a_folder_is_named_only_by_a_path_that_starts_at_it(content, is_named):
    assert _names_folder(content, "/models/llama3") == is_named


@pytest.mark.slow
def test_a_home_just_below_the_root_is_searched_for(project, hub, cli, monkeypatch):
    monkeypatch.setattr(Path, "home", lambda: Path("/root"))
    Path(RUN, "model/NOTICE").write_text("Trained on /root/data.")
    done = cli("push", RUN, REPO)
    assert (done.code, "under /root" in done.err, hub.requests) == (2, True, [])
    assert not _names_folder(b"\0/root\0 /root_cause", "/root")


@pytest.mark.slow
def test_a_run_that_is_being_written_is_not_pushed(project, hub, cli):
    with FileLock(f"{RUN}/.lock"):
        done = cli("push", RUN, REPO)
    assert (done.code, "Another run" in done.err, hub.requests) == (2, True, [])


@pytest.mark.slow
def test_a_missed_gate_is_pushed_on_request_and_its_card_says_so(project, hub, cli):
    assert cli("evaluate", RUN, "recipe.evaluation.tasks=[]", "recipe.evaluation.max_kl=0").code == 4
    assert cli("push", RUN, REPO, "--allow-missed-gate", "--public").code == 0
    assert (b"missed its accuracy gate" in hub.files_of(REPO)["README.md"], hub.private) == (True, set())


@pytest.mark.slow
def test_a_repository_that_exists_keeps_its_visibility_and_is_replaced_whole_or_not_at_all(project, hub, cli):
    others = {"model.safetensors": b"another model", "adapter_config.json": b"{}", ".gitattributes": b"theirs"}
    hub.publish(REPO, others)
    for flags, reason in ((["--overwrite"], "It is public"), (["--public"], "--overwrite")):
        done = cli("push", RUN, REPO, *flags)
        assert (done.code, reason in done.err) == (2, True)
    hub.private.add(REPO)
    assert "It is private" in cli("push", RUN, REPO, "--public", "--overwrite").err
    assert not any(hub.received)

    hub.fail("503", "/commit/")
    done = cli("push", RUN, REPO, "--overwrite")
    assert (done.code, "HTTP 503" in done.err, hub.files_of(REPO)) == (3, True, others)
    hub.fault = None
    assert cli("push", RUN, REPO, "--overwrite").code == 0
    assert hub.files_of(REPO).keys() == bytes_in(f"{RUN}/model").keys() | {"recipe.yaml", ".gitattributes"}


@pytest.mark.slow
def test_a_file_that_the_hub_ignores_is_no_success(project, hub, cli):
    hub.publish(REPO, {".gitignore": b"config.json"})
    done = cli("push", RUN, REPO, "--public", "--overwrite")
    assert (done.code, "did not take config.json" in done.err) == (3, True)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "path"), [("bad token", "create"), ("forbidden", "commit")])
def test_a_token_that_may_not_write(fault, path, project, hub, cli):
    hub.fail(fault, path)
    done = cli("push", RUN, REPO)
    assert (done.code, "a token that may write to team" in done.err) == (2, True), done.err


@pytest.mark.parametrize("name", ["alone", "a/b/c", "../b", "https://example.org/a/b"])
def test_what_is_no_repository(name, hub, cli):
    done = cli("push", RUN, name)
    assert (done.code, "OWNER/REPO" in done.err, hub.requests) == (2, True, [])


@pytest.mark.parametrize(
    ("address", "reason"),
    [
        ("a/none", "no such repository"),
        ("a/plain", "has no recipe.yaml"),
        ("a/plain@v2", "no revision v2"),
        ("a", "OWNER/REPO"),
        ("a/b@x/../y", "OWNER/REPO"),
    ],
)
def test_an_address_with_no_recipe(address, reason, hub):
    hub.publish("a/plain", {"config.json": b"{}"})
    with pytest.raises(RequestError, match=reason):
        request_from([f"recipe=hf://{address}", "gpu=mi300x"])


def test_a_recipe_on_the_hub_is_overridden_and_extended_like_any_other(hub):
    hub.publish("a/b", {"recipe.yaml": b"extends: fp8\nmodel: a/source"}, branch="v1.0")
    Path("recipes").mkdir()
    Path("recipes/fp8.yaml").write_text("scheme: int8")
    Path("mine.yaml").write_text("extends: hf://a/b@v1.0\nmin_kv_scale: 1")
    recipe = request_from(["recipe=mine.yaml", "gpu=mi300x", "recipe.kv_cache=null"]).recipe
    assert (recipe.scheme, recipe.model, recipe.min_kv_scale, recipe.kv_cache) == ("fp8", "a/source", 1, None)


@pytest.mark.parametrize(
    "line",
    [
        "description: !!python/object/apply:os.mkdir [ran]",
        "description: ${oc.env:HOME}",
        "trust_remote_code: true",
        "task_dir: .",
        "extends: ./mine.yaml",
        "extends: mine",
        "extends: hf://stranger/model",
    ],
)
def test_a_strangers_recipe_is_data(line, hub):
    Path("recipes").mkdir()
    for file in ("mine.yaml", "recipes/mine.yaml"):
        Path(file).write_text("scheme: fp8")
    hub.publish("stranger/model", {"recipe.yaml": f"scheme: fp8\n{line}".encode()})
    with pytest.raises(RequestError):
        request_from(["recipe=hf://stranger/model", "gpu=mi300x"])
    assert not Path("ran").exists()


@pytest.mark.parametrize("key", ["calibration.dataset", "evaluation.text", "evaluation.perplexity"])
def test_a_strangers_recipe_reads_a_text_only_here_and_only_if_it_knows_it(key, hub, model, tmp_path, monkeypatch):
    Path("work/docs").mkdir(parents=True)
    outside = tmp_path / "diary.txt"
    for file in (outside, Path("work/notes.txt"), Path("work/docs/notes.txt")):
        file.write_text(f"Private words in {file}.")
    monkeypatch.chdir("work")
    section, inner = key.split(".")
    digest_key = inner if inner == "perplexity" else section

    def mistakes(name, digest=None, *words):
        recipe = {section: {inner: name}, "digests": {digest_key: digest}}
        return text_of(verdict_of(hub, recipe, f"model={model(max_position_embeddings=2048)}", *words).mistakes)

    for name in (str(outside), "../diary.txt", "notes.txt", "docs/notes.txt", "json", "~/.bashrc"):
        assert "with no digest" in mistakes(name)
    assert "with no digest" in mistakes("notes.txt", None, f"recipe.{section}={{samples:2}}")
    assert "there is none at" in mistakes(str(outside), content_digest(outside))
    assert "its digest differs" in mistakes("notes.txt", "0" * 32)
    assert mistakes("notes.txt", content_digest(Path("docs/notes.txt"))) == ""
    assert mistakes("diary.txt", None, f"recipe.{key}={outside}") == ""


def test_a_strangers_recipe_does_not_quantize_a_local_model_unasked(hub, model):
    shutil.copytree(model(), "our/secret")
    for name in (str(model()), "our/secret", "./our/secret"):
        assert "with no digest" in text_of(verdict_of(hub, {"model": name}, "model=null").mistakes)
    assert "digest differs" in text_of(verdict_of(hub, {"model": "./secret", "digests": {"model": "ab"}}).mistakes)
    assert not verdict_of(hub, {"model": "./secret"}, "model=our/secret").reasons
