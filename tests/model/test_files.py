"""An export holds what serving needs, the licence and the remote code, and nothing else of the user's."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import edit_json

from hyperquant.formats import shards
from hyperquant.model.folder import read_folder

PRIVATE = [
    "customer_chats.jsonl",
    "trainer_state.json",
    "job.log",
    "train.py",
    "notices_to_customers.jsonl",
    "notes.md",
    "eval.txt",
    "license_keys.csv",
]
KEPT = [
    "NOTICE",
    "LICENSE-MODEL",
    "LICENSE-APACHE-2.0",
    "USE_POLICY.md",
    "preprocessor_config.json",
    "merges.txt",
    "tokenizer.model",
]


@pytest.fixture
def source(model):
    return Path(shutil.copytree(model(), "source"))


def test_only_listed_files_and_the_code_that_the_configs_name_are_kept(source):
    before = set(read_folder(source).auxiliary_files)
    for name in (*PRIVATE, *KEPT, "ops.py", "layers.py", "tokenization_x.py"):
        (source / name).write_text("{}")
    (source / "modeling_x.py").write_text("import train\nfrom .layers import Block\nfrom . import ops\n")
    (source / "checkpoint-500").mkdir()
    (source / "checkpoint-500/tokenizer.json").write_text("{}")
    edit_json(source / "config.json", lambda c: c.update(auto_map={"AutoModel": "modeling_x.X"}))
    edit_json(
        source / "tokenizer_config.json", lambda c: c.update(auto_map={"AutoTokenizer": ["tokenization_x.T", None]})
    )
    code = {"modeling_x.py", "layers.py", "ops.py", "tokenization_x.py"}
    assert set(read_folder(source).auxiliary_files) == before | set(KEPT) | code


@pytest.mark.slow
def test_what_was_left_is_listed_but_not_in_the_card_and_may_change_during_the_job(source, cli, monkeypatch):
    for name in PRIVATE:
        (source / name).write_text("private")
    real_copy = shards.copy_files

    def copy_and_log(*arguments):
        real_copy(*arguments)
        (source / "job.log").write_text("private, and longer")

    monkeypatch.setattr(shards, "copy_files", copy_and_log)
    done = cli("recipe=ptpc_fp8", "gpu=mi355x", "model=source", "recipe.evaluation.text=null", "output_dir=run")
    assert done.code == 0, done.err
    assert json.loads(Path("run/result.json").read_text())["files_left_out"] == sorted(PRIVATE)
    for name in PRIVATE:
        assert not Path("run/model", name).exists()
        assert name in done.err
        assert name in Path("run/report.html").read_text()
        assert name not in Path("run/model/README.md").read_text()
    assert cli("evaluate", "run").code == 0
