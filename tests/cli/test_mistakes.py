"""The mistakes that a newcomer makes on the tutorial's path."""

import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest

from hyperquant.cli import setup


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("plan --recipe ptpc_fp8 --gpu=mi300x --params 1b", "KEY=VALUE, with no dashes"),
        ("recipe=fp8 --device cpu --output-dir a", "KEY=VALUE, with no dashes"),
        ("plan ptpc_fp8 mi300x params=1b", "Each setting is one word"),
        ("plan recipe = ptpc_fp8 gpu= mi300x params =1b", "Each setting is one word"),
        ("quantize=fp8, exclude lm_head gpu=t4", "in quotes if it has spaces"),
        ("plan Recipe=ptpc_fp8 gpu=mi300x params=1b", "Did you mean recipe"),
        ("quantize recipe=fp8 --gpu t4", "A job is its settings alone"),
        ("run recipe=fp8", "A job is its settings alone"),
        ("plan gpu=mi300x model=", "If that comes from a shell variable, set the variable"),
        ("plan gpu=cuda params=1b", "Where the work is done now is recipe.device="),
        ("plan gpu=mi300x recipe=uint4_wo_32", "Use quantize=uint4_wo_32,"),
        ("gpu=mi300x recipe=first", "Use recipe=first/recipe.yaml."),
        ("gpu=mi300x recipe=fp8 recipe.evaluation=null", "set recipe.evaluation.text=null"),
        ("gpu=mi300x recipe=fp8 overwrite=yess", "It should be true or false, but is 'yess'."),
        ("gpu=mi300x recipe=first/result.json", "Use recipe=first/recipe.yaml."),
        ("bench first/model", "Name the run's folder, "),
        ("--json inspect ./nope", "no folder"),
        ("--config-dir first verify first/model --gpu nope", "There is no GPU 'nope'"),
        ("--json lisst", "Did you mean list"),
        ("recipe=fp8 gpu=ours", "add --config-dir DIR"),
        ("recipe=fp8 gpu=t4 defaults=1", "defaults: Unknown key"),
        ("recipe=hydras.yaml gpu=t4", "use `extends:`"),
        ("recipe=fp8 gpu=t4 ~gpu.features", "gpu.features: It has no default"),
        ("recipe=fp8 gpu=mi300x model=first", "It is a run's folder"),
        ("serve first", "the job printed after `Serve:`"),
        ("bench ./nothing", "Name the folder that a job wrote"),
        ("gpu=mi30 recipe=fp8 recipe.layers.Wqkv=fp8", "There is no GPU 'mi30'"),
    ],
)
def test_a_mistaken_command_is_told_what_to_do(typed, advice, cli):
    Path("first/model").mkdir(parents=True)
    Path("first/result.json").write_text('{"format": 1}')
    Path("first/recipe.yaml").write_text("scheme: fp8")
    Path("hydras.yaml").write_text("defaults: [fp8]")
    done = cli(*shlex.split(typed))
    assert done.code == 2
    assert advice in done.err


def test_an_engine_is_set_up_by_its_everyday_name(cli, monkeypatch):
    monkeypatch.setattr(setup, "format_loaded_by", lambda engine: SimpleNamespace(set_up=lambda _: [engine]))
    assert cli("setup", "llama.cpp").out == "llamacpp\n"
