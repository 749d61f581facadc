"""Made example/: what a user of version 0.2.0 has on disk. tests/released/ checks that it all still works.

It was run once, with commit 1df876f and this repository's tests/ on PYTHONPATH. Never run it again with newer code,
and never edit example/: a test that fails on those files means that users' files would fail too.

To store the next format, copy this script into tests/stored/format-2/ and run it there with the release that first
writes that format. Put that run's recipe.yaml and result.json beside it, add tests for the new folder to
tests/released/, and keep the old folder and its tests.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import tiny
import yaml

from hyperquant.cli import main as hyperquant

# Results record absolute paths, so they are made in a folder that names nobody's machine.
HOME = Path("/srv/example")
STORED = Path(__file__).resolve().parent / "example"

TEAM_RECIPE = """\
extends: ptpc_fp8
calibration: {dataset: calibration.jsonl, samples: 4}
evaluation: {text: evaluation.txt, samples: 4, seq_len: 32, tasks: [pick], max_gap: 0.9}
"""
OUR_RECIPE = """\
description: FP8, with the MLPs in MXFP4
extends: team
layers: {"*mlp": mxfp4}
exclude_layers: ["model.layers.0.self_attn.o_proj"]
"""


def write_recipes(folder):
    folder.mkdir()
    (folder / "team.yaml").write_text(TEAM_RECIPE)
    (folder / "ours.yaml").write_text(OUR_RECIPE)
    (folder / "evaluation.txt").write_text("\n".join(tiny.sentences(8, seed=1)) + "\n")
    with (folder / "calibration.jsonl").open("w") as file:
        for sentence in tiny.sentences(4, seed=0):
            print(json.dumps({"text": sentence}), file=file)


def write_task(folder):
    folder.mkdir()
    with (folder / "rows.jsonl").open("w") as file:
        for number, start in enumerate(tiny.sentences(12, seed=2, shortest=4, longest=8)):
            print(json.dumps({"start": start, "choices": ["river", "stone"], "label": number % 2}), file=file)
    task = {
        "task": "pick",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{start}}",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "pick.yaml").write_text(yaml.safe_dump(task))


def run_jobs():
    inputs = ["model=source", "task_dir=tasks"]
    assert hyperquant(["recipe=mine/ours.yaml", "gpu=mi355x", *inputs, "output_dir=run"]) == 0
    grid = ["recipe=mine/team.yaml", "recipe.scheme=ptpc_fp8,mxfp4", "gpu=mi300x,mi355x"]
    assert hyperquant(["-m", *grid, *inputs, "output_dir=sweep"]) == 0


def main():
    HOME.mkdir()
    os.chdir(HOME)
    tiny.save_model(HOME / "source", "llama", hidden_size=64, intermediate_size=64, vocab_size=320)
    write_recipes(HOME / "mine")
    write_task(HOME / "tasks")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HYPERQUANT_CACHE"] = cache
        run_jobs()
    # The libraries' messages name the folders that they are installed in.
    for log in HOME.rglob("hyperquant.log"):
        log.write_text("")
    shutil.move(HOME, STORED)


if __name__ == "__main__":
    main()
