"""The wheel, and one real model."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT

import hyperquant
from hyperquant.model.locate import open_model

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
def test_the_wheel_runs_the_main_job_from_another_folder(model, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    script = "import hyperquant.cli as cli; assert '/site/' in cli.__file__; raise SystemExit(cli.main())"
    words = ["recipe=fp8", "gpu=mi300x", f"model={model()}", "output_dir=run"]
    subprocess.run([sys.executable, "-c", script, *words], env=os.environ | {"PYTHONPATH": "site"}, check=True)
    assert Path("run/model/config.json").exists()
    subprocess.run([sys.executable, "-c", script, "example"], env=os.environ | {"PYTHONPATH": "site"}, check=True)
    assert "model-written" in Path("tasks/tickets.yaml").read_text()
    assert Path("site/hyperquant/conf/recipe.schema.json").exists()
    assert "model-written" in Path("site/hyperquant/conf/general/README.md").read_text()


@pytest.mark.slow
def test_a_real_model_from_the_hub():
    try:
        revision = open_model(REAL_MODEL).revision
    except hyperquant.RequestError as error:
        pytest.skip(str(error))
    short = [f"recipe.{part}.{key}" for part in ("calibration", "evaluation") for key in ("samples=4", "seq_len=96")]
    result = hyperquant.run("fp8", "mi355x", model=REAL_MODEL, output_dir="run", overrides=short)
    assert 0.005 < result.fidelity.kl < 0.08
    assert result.fidelity.source_perplexity < 50
    assert f"revision: {revision}" in Path("run/recipe.yaml").read_text()
