"""Each fault is planted in a sound export, and `hyperquant verify` must find and name it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from compressed import write
from helpers import config_of, edit_json, edit_tensors, text_of
from quantized_sources import save_release

from hyperquant import RequestError
from hyperquant.config import catalog
from hyperquant.formats import format_named
from hyperquant.formats.compressed_tensors import exporter
from hyperquant.jobs.job import FaultyExport
from hyperquant.model.folder import read_folder

pytestmark = pytest.mark.slow
ATTENTION = "model.layers.0.self_attn"
IN_FP8 = f"{ATTENTION}.o_proj"
IN_UINT4 = "model.layers.0.mlp.down_proj"
IN_NVFP4 = "model.layers.1.mlp.up_proj"
EXCLUDED = "model.layers.1.self_attn.o_proj"
MIXED = ["recipe=fp8", "recipe.layers={*0.mlp:uint4_wo_32,*1.mlp:nvfp4}", f"recipe.exclude_layers=[{EXCLUDED}]"]


@pytest.fixture(scope="module")
def sound(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound") / "export"
    write(model(), folder, *MIXED)
    return folder


@pytest.fixture
def export(sound):
    return Path(shutil.copytree(sound, "export"))


def check(folder, source=None, engine="vllm", gpu=None):
    profile = {each.name: each for each in catalog.gpus()}.get(gpu)
    source = source and read_folder(source)
    return format_named("compressed_tensors").check(folder, source, catalog.engine(engine), 1, profile)


def faults(*arguments, **options):
    return text_of(check(*arguments, **options).faults)


def edit_config(folder, change):
    edit_json(folder / "config.json", lambda config: change(config["quantization_config"]))


def test_a_sound_export_passes_every_check_in_each_engine(export, model):
    for engine in ("vllm", "sglang"):
        report = check(export, model(), engine, "b200")
        assert (report.faults, report.not_checked, report.quantized_layers) == ((), (), 13)
    assert check(export, model(), "transformers").faults == ()
    assert "fp8 in dense layers is emulated on b200" in faults(export, engine="transformers", gpu="b200")
    assert "uint4_wo_32 in dense layers is unsupported on mi300x" in faults(export, engine="sglang", gpu="mi300x")


@pytest.mark.parametrize(
    "name",
    [f"{IN_FP8}.input_scale", f"{IN_UINT4}.weight_scale", f"{IN_NVFP4}.input_global_scale", f"{ATTENTION}.v_scale"],
)
@pytest.mark.parametrize(("value", "word"), [("nan", "NaN"), ("inf", "infinite"), (0, "zero"), (1, "default")])
def test_a_bad_scale(name, value, word, export):
    edit_tensors(export, lambda tensors: tensors[name].fill_(float(value)))
    [fault] = check(export).faults
    assert fault.where == name
    assert word in fault.message


@pytest.mark.parametrize(
    "name",
    [
        *[f"{IN_FP8}.{end}" for end in ("weight", "weight_scale", "input_scale")],
        *[f"{IN_UINT4}.weight_{end}" for end in ("packed", "scale", "zero_point", "shape")],
        *[f"{IN_NVFP4}.{end}" for end in ("weight_packed", "weight_global_scale", "input_global_scale")],
        f"{ATTENTION}.k_scale",
        f"{ATTENTION}.v_scale",
    ],
)
def test_a_lost_tensor(name, export):
    edit_tensors(export, lambda tensors: tensors.pop(name))
    assert name.removesuffix("_packed") in faults(export)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        (f"{IN_UINT4}.weight_packed", lambda words: words ^ 0x08080808, "further from the source"),
        (f"{IN_UINT4}.weight_zero_point", lambda words: words ^ 0x4, "further from the source"),
        (f"{IN_UINT4}.weight_scale", lambda scales: scales.T.contiguous(), "the config declares"),
        (f"{IN_UINT4}.weight_shape", lambda shape: shape.flip(0), "It says [256, 128], but the matrix is [128, 256]"),
        (f"{IN_NVFP4}.weight_global_scale", torch.reciprocal, "further from the source"),
        (f"{IN_NVFP4}.weight_global_scale", lambda scale: scale * 1.001, "keeps one weight_global_scale"),
        (f"{ATTENTION}.k_scale", lambda scale: scale.repeat(2), "It holds 2 scales"),
        (f"{EXCLUDED}.weight", torch.neg, "it differs from the source's"),
    ],
)
def test_a_wrong_tensor(name, change, words, export, model):
    edit_tensors(export, lambda tensors: tensors.update({name: change(tensors[name])}))
    assert words in faults(export, model())


def group(config, number):
    return config["config_groups"][f"group_{number}"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda config: config["ignore"].remove(EXCLUDED), "missing from `ignore`"),
        (lambda config: config["ignore"].append("re:.*down_proj"), "quantized, but listed in `ignore`"),
        (lambda config: config["ignore"].append("re:("), "not a regular expression"),
        (lambda config: group(config, 1)["targets"].remove(IN_UINT4), f"{IN_UINT4}.weight: This tensor is missing"),
        (lambda config: group(config, 1)["weights"].update(group_size=64), "the config declares"),
        (lambda config: group(config, 1)["weights"].update(symmetric=True), "further from the source"),
        (lambda config: group(config, 1).update(format="int-quantized"), "none that hyperquant writes"),
        (lambda config: group(config, 0)["input_activations"].update(symmetric=False), "none that hyperquant writes"),
        (lambda config: group(config, 2)["input_activations"].update(group_size=7), "none that hyperquant writes"),
        (lambda config: group(config, 0).update(targets=[]), "no group of the config targets it"),
        (lambda config: group(config, 0).update(targets=None), "config_groups.group_0.targets"),
        (lambda config: config.update(kv_cache_scheme=None), "no engine uses this scale"),
        (lambda config: config["kv_cache_scheme"].update(type="int"), "only a symmetric FP8 cache"),
        (lambda config: config.update(format="dense"), "the weights are floats"),
    ],
)
def test_a_wrong_config(change, words, export, model):
    edit_config(export, change)
    assert words in faults(export, model())


def test_a_scheme_with_no_name_is_not_passed_as_one_that_the_engine_runs(export):
    def as_another_tools_nvfp4a16(config):
        del config["applied_algorithms"]
        group(config, 2)["input_activations"] = None

    edit_config(export, as_another_tools_nvfp4a16)
    assert "that vLLM loads and runs model.layers.1.mlp" in check(export, gpu="b200").not_checked[-1]


@pytest.mark.parametrize(("actorder", "is_refused"), [("group", True), (True, True), ("weight", False)])
def test_vllm_refuses_groups_in_activation_order(actorder, is_refused, export):
    edit_config(export, lambda config: group(config, 1)["weights"].update(actorder=actorder))
    assert ("vLLM refuses groups in activation order" in faults(export)) == is_refused
    assert "activation order" not in faults(export, engine="transformers")


def test_sglang_needs_the_name_of_a_fused_layer_and_vllm_does_not(export):
    edit_config(export, lambda config: group(config, 1)["targets"].remove("model.layers.0.mlp.gate_up_proj"))
    assert faults(export) == ""
    assert "looks for model.layers.0.mlp.gate_up_proj in the config" in faults(export, engine="sglang")


def test_an_exclusion_needs_the_engines_own_name(model):
    folder = Path("export")
    write(model("granitemoehybrid"), folder, "recipe.exclude_layers=[*mamba*]")
    kept = [name for name in config_of(folder)["quantization_config"]["ignore"] if ".mixer." not in name]
    edit_config(folder, lambda config: config.update(ignore=kept))
    assert "mixer.in_proj in the config, and so loads it as ptpc_fp8" in faults(folder)


def test_a_job_does_not_pass_what_it_packed_wrongly(model, monkeypatch):
    def repack_in_quarks_order(scheme, tensors, rows, columns):
        stored = repack(scheme, tensors, rows, columns)
        return stored | {"weight_packed": tensors["weight"]}

    repack = exporter.repack
    monkeypatch.setattr(exporter, "repack", repack_in_quarks_order)
    with pytest.raises(FaultyExport, match="further from the source"):
        write(model(), Path("export"), "recipe.scheme=int4_wo_per_channel")


def test_what_cannot_be_checked_is_not_passed(export):
    edit_config(export, lambda config: config.update(transform_config={"config_groups": {}}))
    with pytest.raises(RequestError, match="transforms"):
        check(export)


@pytest.mark.parametrize("storage", ["compressed_channel_fp8", "int4"])
def test_the_packages_own_checkpoints_are_verified_as_far_as_their_recipe_allows(storage, model, cli):
    folder, _ = save_release(model(), Path("theirs"), storage)
    words = ["verify", folder, "--source", model(), "--json"]
    without_a_recipe = json.loads(cli(*words).out)
    assert without_a_recipe["faults"] == []
    assert "nothing says which algorithms" in without_a_recipe["not_checked"][0]

    (folder / "recipe.yaml").write_text("default_stage:\n  default_modifiers:\n    QuantizationModifier: {}\n")
    assert cli(*words).code == 0
    edit_tensors(folder, lambda tensors: tensors[f"{IN_UINT4}.weight_scale"][0].mul_(1.5))
    assert "further from the source" in cli(*words).out
