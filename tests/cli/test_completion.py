"""Shell completion of verbs, recipes, GPUs, keys and their values."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hyperquant.cli.completion import completions


@pytest.fixture(autouse=True)
def files():
    for name in ("team/gpu/half.yaml", "team/recipe/ours.yaml", "recipes/mine.yaml", "logs/chat.jsonl", "logs/$(id)"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("pl", "plan"),
        ("reci", "recipe. recipe="),
        ("recipe=int4_g", "recipe=int4_gptq"),
        ("recipe=min", "recipe=mine"),
        ("recipe=./recipes/", "recipe=./recipes/mine.yaml"),
        ("plan recipe=fp8 gpu=mi35", "gpu=mi350x gpu=mi355x"),
        ("-m gpu=t4,h2", "gpu=t4,h200"),
        ("-cd team gpu=ha", "gpu=half"),
        ("--config-dir=team recipe=ou", "recipe=ours"),
        ("-cd missing gpu=ha", ""),
        ("recipe.cal", "recipe.calibration."),
        ("evaluate run recipe.evaluation.max_", "recipe.evaluation.max_gap= recipe.evaluation.max_kl="),
        ("recipe.goal.quality=m", "recipe.goal.quality=maximum recipe.goal.quality=medium"),
        ("recipe.scheme=ptpc_f", "recipe.scheme=ptpc_fp8"),
        ("recipe.algorithm=aw", "recipe.algorithm=awq"),
        ("engine=sg", "engine=sglang"),
        ("overwrite=", "overwrite=false overwrite=true"),
        ("~recipe.kv", "~recipe.kv_cache"),
        ("++bench.ena", "++bench.enabled="),
        ("model=lo", "model=logs/"),
        ("recipe.calibration.dataset=logs/", "recipe.calibration.dataset=logs/chat.jsonl"),
        ("--cf", "--cfg"),
        ("--cfg ", "all hydra job"),
        ("list ", "gpus models recipes"),
        ("verify ", ""),
        ("no.such.", ""),
        ("quantize='fp8, gp", ""),
    ],
)
def test_what_a_word_may_become(typed, expected):
    assert completions(f"hyperquant {typed}") == expected.split()


def test_the_word_at_the_cursor_is_completed(cli, monkeypatch):
    monkeypatch.setenv("COMP_LINE", "hyperquant gpu=mi35 tp=2")
    monkeypatch.setenv("COMP_POINT", "19")
    assert cli("-sc", "query=bash").out == "gpu=mi350x gpu=mi355x\n"


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_each_shells_script_names_the_command(shell, cli):
    assert " hyperquant" in cli("-sc", f"install={shell}").out
    assert "hydra_" in cli("--shell-completion", f"uninstall={shell}").out


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bash"), reason="It needs bash.")
def test_in_bash(cli):
    program = Path("hyperquant").absolute()
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m hyperquant "$@"\n')
    program.chmod(0o755)
    press_tab = """
COMP_LINE="hyperquant -cd team gpu=ha"; COMP_POINT=${#COMP_LINE}; COMP_CWORD=3
$(complete -p hyperquant | sed 's/.*-F \\([a-z_]*\\).*/\\1/')
echo "${COMPREPLY[@]}"
"""
    script = cli("-sc", "install=bash").out + press_tab
    environment = os.environ | {"PATH": f"{program.parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout == "gpu=half\n"


def test_a_reader_who_leaves_the_script_early_is_no_error(cli, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w", buffering=1) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        done = cli("-sc", "install=zsh")
    assert (done.code, done.err) == (0, "")
