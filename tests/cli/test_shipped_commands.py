"""The command in the first line of each shipped recipe and GPU profile."""

import pytest
from helpers import ROOT

PROFILES = sorted(ROOT.glob("conf/gpu/*.yaml"))
FILES = [*sorted(ROOT.glob("recipes/*.yaml")), *(pytest.param(file, marks=pytest.mark.long) for file in PROFILES)]


@pytest.mark.slow
@pytest.mark.parametrize("file", PROFILES, ids=lambda file: file.stem)
def test_each_profile_opens_with_a_command_that_the_plan_accepts(file, cli, model):
    _, *words = file.read_text().splitlines()[0].removeprefix("# ").split()
    assert cli("plan", *words, f"model={model('mistral')}").code == 0


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_each_shipped_file_opens_with_a_command_that_runs(file, cli, model, text):
    program, *words = file.read_text().splitlines()[0].removeprefix("# ").split()
    assert program == "hyperquant"
    assert any(word.endswith(f"={file.stem}") for word in words)
    model_type = "granitemoehybrid" if "granite" in file.stem or "moe" in file.stem else "mistral"
    source = model("qwen2_moe" if file.stem == "mxfp4_moe_fp8" else model_type)
    if file.stem == "fp8_block":
        source = model(model_type, num_key_value_heads=4)  # k and v must fill a block.
    if file.stem.startswith("gguf"):
        # These need llama.cpp, so they are run by `make test-engines`.
        assert cli("plan", *words, f"model={source}").code == 0
        return
    done = cli(*words, f"model={source}", *text, "recipe.evaluation.tasks=[]")
    assert done.code == 0, done.err
    assert "KL divergence" in done.out
