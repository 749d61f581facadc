"""The Python interface."""

import json
import shutil
import subprocess
import sys
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml
from helpers import edit_tensors
from matrix import wider
from omegaconf import OmegaConf

import hyperquant


@pytest.mark.slow
def test_the_python_function(model, text, tmp_path):
    result = hyperquant.run("ptpc_int8", "MI210", model=model(), output_dir=tmp_path / "run", overrides=text)
    assert result == hyperquant.Result.model_validate_json((tmp_path / "run/result.json").read_bytes())
    with pytest.raises(hyperquant.RequestError) as raised:
        hyperquant.run("fp8", "mi210", model=model())
    assert (raised.value.exit_code, raised.value.problems[0].where) == (2, "recipe.scheme")


@pytest.mark.parametrize(("recipe", "gpu", "supported"), [("ptpc_fp8", "mi300x", True), ("mxfp4", "mi300x", False)])
def test_plan_says_what_the_command_says(recipe, gpu, supported, model, plan):
    verdict = hyperquant.plan(recipe, gpu, model=model(), overrides=["tp=2"])
    printed = plan(f"recipe={recipe}", f"gpu={gpu}", f"model={model()}", "tp=2")
    assert (verdict.supported, bool(verdict), printed["supported"]) == (supported,) * 3
    assert [asdict(reason) for reason in verdict.reasons] == printed["reasons"]
    assert verdict.size.model_dump() == printed["size"]
    assert 0 < verdict.size.export_bytes < verdict.size.source_bytes
    assert verdict.details["layers"] == printed["layers"]
    assert list(Path().iterdir()) == []


def test_plan_raises_only_for_arguments_that_name_nothing():
    with pytest.raises(hyperquant.RequestError, match="no recipe 'fp9'"):
        hyperquant.plan("fp9", "mi300x")
    verdict = hyperquant.plan("fp8", "mi300x", model="./missing")
    assert (verdict.supported, verdict.reasons[0].where, verdict.size.export_bytes) == (False, "model", None)


@pytest.mark.slow
def test_plan_imports_no_torch(model):
    script = f"import sys, hyperquant; assert hyperquant.plan('fp8', 'h100', model='{model()}'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers"} & set(modules.split())


@pytest.mark.slow
def test_a_recipe_is_a_name_a_path_or_a_dict(model):
    Path("base.yaml").write_text("extends: ptpc_fp8\nmin_kv_scale: 0.5")
    keys = {"extends": "./base.yaml", "Model": model(), "exclude_layers": ("*down_proj",), "layers": {"mlp": "FP8"}}
    before = deepcopy(keys)
    as_yaml = keys | {"Model": str(model()), "exclude_layers": ["*down_proj"]}
    Path("recipes").mkdir()
    Path("recipes/mine.yaml").write_text(yaml.safe_dump(as_yaml))
    Path("mine.yaml").write_text(yaml.safe_dump(as_yaml))
    Path("recipes/base.yaml").write_text(Path("base.yaml").read_text())

    expected = hyperquant.plan("mine", "mi300x").details["recipe"]
    assert (expected["min_kv_scale"], expected["exclude_layers"]) == (0.5, ["*down_proj"])
    for recipe in (keys, OmegaConf.create(as_yaml), Path("mine.yaml")):
        assert hyperquant.plan(recipe, "mi300x").details["recipe"] == expected
    assert keys == before


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        ({"scheme": "fp8", "description": "${oc.env:HOME}"}, "may not use"),
        ({"scheme": "fp8", "trust_remote_code": True}, "may not set this"),
        *wider(
            ({"scheme": "fp8", "_target_": "os.getcwd"}, "Unknown key"),
            ({"scheme": print}, "not plain data"),
            ({"extends": "fp9"}, "no recipe"),
            ({}, "names no scheme"),
        ),
        (["fp8"], "a name, a path or a dict"),
    ],
)
def test_a_dict_is_held_to_the_rules_of_a_file(recipe, reason):
    with pytest.raises(hyperquant.RequestError, match=reason):
        hyperquant.run(recipe, "mi300x", model="source")


@pytest.mark.slow
def test_run_and_verify_with_a_dict(model, text, cli):
    recipe = {"scheme": "ptpc_int8", "model": model()}
    result = hyperquant.run(recipe, "mi300x", output_dir="run", overrides=text)
    assert (result.status, result.recipe) == ("done", "ptpc_int8")
    sound = hyperquant.verify("run", source=model(), gpu="MI300X")
    assert (sound.ok, sound.faults, sound.not_checked) == (True, (), ())

    # Away from its run's checksums, only a comparison with the source can find this fault.
    edit_tensors("run/model", lambda tensors: tensors["model.norm.weight"].mul_(2))
    assert hyperquant.verify(shutil.copytree("run/model", Path("copy"))).ok
    assert not hyperquant.verify("run").ok
    faulty = hyperquant.verify("run", source=model())
    assert (faulty.ok, faulty.faults[0].where) == (False, "model.norm.weight")
    assert json.loads(json.dumps(asdict(faulty))) == json.loads(cli("verify", "run", "--source", model(), "--json").out)
    for named in (recipe, "run/recipe.yaml"):
        assert hyperquant.verify("run", recipe=named).faults == faulty.faults


@pytest.mark.parametrize("wrong", [{"engine": "vlm"}, {"gpu": "mi999"}, {"tp": 0}, {"recipe": "fp9"}])
def test_verify_refuses_wrong_arguments(wrong):
    with pytest.raises(hyperquant.RequestError) as raised:
        hyperquant.verify("run", **wrong)
    assert raised.value.problems[0].where in wrong
