"""Every family's exports in vLLM's own model classes. vLLM is the judge of the names in the families' files."""

import re
import shutil
from functools import cache

import pytest
import releases
import torch
from compressed import FORMAT
from helpers import edit_json, edit_tensors, text_of
from in_engines import (
    MODELS,
    assert_every_tensor_has_a_parameter,
    export,
    groups_of,
    layers_in,
    mixture,
    scheme_in,
    spell_as_released,
)
from plans import exporter_of
from tiny_families import save_family

from hyperquant.config import catalog
from hyperquant.formats import format_named
from hyperquant.model.engine_names import module_of
from hyperquant.model.family import families
from hyperquant.model.folder import read_folder
from hyperquant.planning.choices import in_fused_groups

pytestmark = pytest.mark.engines
VLLM = catalog.engine("vllm")
KV_CACHE = "recipe.kv_cache=fp8"
TOKENS = [0, *range(200, 260)]

# The families' files say how far each is checked, and `hyperquant list models` repeats it.
MATCHED = [case for case, (name, _) in MODELS.items() if families()[name].checked_in_vllm.depth != "none"]
COMPARED = [case for case, (name, _) in MODELS.items() if families()[name].checked_in_vllm.depth == "log-probabilities"]

REFUSED = [("deepseek_v4", "fp8"), ("gpt_oss", "nvfp4"), ("gpt_oss", "uint4_wo_32"), ("llama4", "uint4_wo_32")]
REFUSED += [("minimax_m3", "fp8"), ("minimax_m3", "nvfp4")]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    @cache
    def make(family):
        name, changes = MODELS[family]
        folder = save_family(tmp_path_factory.mktemp(family), name, **changes)
        if name == "phimoe":
            # vLLM's class loads the head's bias and never adds it.
            edit_tensors(folder, lambda tensors: tensors["lm_head.bias"].zero_())
        return folder

    return make


def assert_vllm_loads_what_we_wrote(plan, folder, vllm):
    tensors = read_folder(folder).tensors
    with_draft = any("mtp." in name or ".eh_proj." in name for name in tensors)
    edit_json(folder / "config.json", spell_as_released)
    answer = vllm("modules", folder, with_draft=with_draft)
    assert "error" not in answer, answer["error"][-3000:]
    # A draft head that has no embedding and head of its own is given the model's.
    shared = re.compile(r"^draft\..*(embed_tokens|shared_head\.head)$")
    modules = {name: it for name, it in answer["modules"].items() if layers_in(it) or not shared.search(name)}
    assert_same_schemes(plan, modules)
    assert_every_tensor_has_a_parameter(set(tensors), modules)
    assert text_of(format_named(plan.recipe.format.name).check(folder, None, VLLM, 1, None).faults) == ""


def assert_same_schemes(plan, modules):
    written = {layer.name: scheme for layer, scheme in plan.selection.stored.items()}
    group_of = {}
    for group in in_fused_groups(plan.selection.stored):
        for layer in group:
            group_of[layer.name] = {member.name for member in group}

    for name, module in modules.items():
        chosen = scheme_in(module["entry"])
        layers = layers_in(module)
        assert {written.get(layer) for layer in layers or [None]} == {chosen}, f"{name} holds {layers}"
        for layer in layers & written.keys():
            assert group_of[layer] == layers, f"{name} fuses other layers than the family's file says"


@pytest.mark.parametrize("family", MATCHED)
@pytest.mark.parametrize("case", ["even", pytest.param("fp8", marks=pytest.mark.guard), "odd", "nvfp4", "uint4_wo_32"])
def test_vllm_picks_the_scheme_that_we_wrote_and_loads_every_tensor(family, case, source, vllm, tmp_path):
    if (family, case) in REFUSED:
        pytest.skip("the plan refuses it")
    if case == "fp8":
        words = ["recipe=fp8"]
    elif case in ("even", "odd"):
        words = ["recipe=ptpc_fp8", *mixture(source(family), int(case == "odd"))]
    else:
        words = ["recipe=ptpc_fp8", f"recipe.scheme={case}"]
    exporter = export(source(family), tmp_path / "export", *words)
    assert_vllm_loads_what_we_wrote(exporter.plan, tmp_path / "export", vllm)


@pytest.mark.parametrize("family", MATCHED)
@pytest.mark.parametrize(("first", "scheme"), [(0, "nvfp4"), (1, "mxfp4")])
def test_vllm_does_so_in_compressed_tensors_too(family, first, scheme, source, vllm, tmp_path):
    """Between them, the two mixtures exclude and override each layer. Both have KV-cache scales."""
    words = mixture(source(family), first, scheme, catalog.loader("vllm", "compressed_tensors"))
    exporter = export(source(family), tmp_path / "export", "recipe=ptpc_fp8", FORMAT, "gpu=b200", *words, KV_CACHE)
    assert_vllm_loads_what_we_wrote(exporter.plan, tmp_path / "export", vllm)


@pytest.mark.parametrize("scheme", catalog.formats()["compressed_tensors"].schemes)
def test_vllm_loads_dense_layers_and_experts_in_each_scheme_of_compressed_tensors(scheme, source, vllm, tmp_path):
    words = ["recipe=ptpc_fp8", FORMAT, "gpu=h100", f"recipe.scheme={scheme}"]
    # Only Marlin takes experts with a scale for each channel, and it is not chosen here.
    if scheme == "int8" or scheme.endswith("per_channel"):
        words.append("recipe.exclude_layers=[*experts*]")
    if scheme == "int4_128_fp8":
        words.append("recipe.exclude_layers=[attention,experts]")  # They are narrower than its kernels' tiles.
    exporter = export(source("qwen2_moe"), tmp_path / "export", *words)
    assert_vllm_loads_what_we_wrote(exporter.plan, tmp_path / "export", vllm)


@pytest.mark.parametrize("family", [pytest.param("granitemoe", marks=pytest.mark.guard), "qwen3_moe", "deepseek_v3"])
@pytest.mark.parametrize("job", ["mxfp4_moe_tuned", "mxfp4_moe_tuned recipe.scheme=mxfp4", "fp8_tuned"])
def test_vllm_loads_tuned_experts(family, job, source, quantized, vllm, tmp_path):
    recipe, *words = job.split()
    result = quantized(source(family), *words, "recipe.evaluation.text=null", recipe=recipe)
    folder = shutil.copytree(result.model_path, tmp_path / "export")
    assert_vllm_loads_what_we_wrote(exporter_of(result).plan, folder, vllm)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return cache(lambda name: releases.save(tmp_path_factory.mktemp("release"), name))


@pytest.mark.parametrize("gpu", ["mi355x", "mi300x"])
@pytest.mark.parametrize("name", releases.RELEASES)
def test_vllm_fills_every_parameter_from_a_releases_export(name, gpu, release, vllm, tmp_path):
    words = releases.RELEASES[name].commands[gpu == "mi300x"].split()
    exporter = export(release(name), tmp_path / "export", *words, f"gpu={gpu}", "allow_emulated=false")
    assert_vllm_loads_what_we_wrote(exporter.plan, tmp_path / "export", vllm)


@pytest.mark.parametrize("stored_as", ["safetensors", "compressed-tensors"])
@pytest.mark.parametrize("layers", ["[experts]", "[experts,mtp]", "[mtp]", "[]"])
@pytest.mark.parametrize("name", releases.WITH_A_DRAFT)
def test_vllm_loads_a_draft_head_as_released_or_quantized(name, layers, stored_as, release, vllm, tmp_path):
    layers = layers.replace("experts,", "mlp,") if name.startswith("MiMo") else layers
    words = ["recipe=mxfp4_moe", f"recipe.include_layers={layers}", f"recipe.export.format={stored_as}"]
    exporter = export(release(name), tmp_path / "export", *words)
    assert_vllm_loads_what_we_wrote(exporter.plan, tmp_path / "export", vllm)


def logprobs_of(logits):
    return next(logits).float().log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]


def assert_vllm_predicts_what_we_measured(exporter, folder, vllm, tp=1):
    ours = logprobs_of(exporter.logits(folder, [TOKENS], lambda: None))
    edit_json(folder / "config.json", spell_as_released)
    answer = vllm("predict", folder, tokens=TOKENS, tp=tp)
    assert "error" not in answer, answer["error"][-3000:]
    # The two round their activations independently, so the yardstick is what quantization itself changes.
    effect = (logprobs_of(exporter.source_logits([TOKENS], lambda: None)) - ours).abs().mean()
    distance = (torch.tensor(answer["logprobs"]) - ours).abs().mean()
    assert distance < 2 * effect


@pytest.mark.parametrize("family", COMPARED)
@pytest.mark.parametrize("stored_as", ["safetensors", "compressed-tensors"])
def test_vllm_predicts_what_we_measured(family, stored_as, source, vllm, tmp_path):
    """Quantized experts have no CPU kernel, so they are excluded, and so is every third group of the rest."""
    excluded = {}
    for number, group in enumerate(groups_of(source(family))):
        if number % 3 == 1 or group[0].expert:
            excluded.update(dict.fromkeys(map(module_of, group)))
    words = ["recipe=ptpc_fp8", f"recipe.export.format={stored_as}", f"recipe.exclude_layers=[{','.join(excluded)}]"]
    exporter = export(source(family), tmp_path / "export", *words)
    assert_vllm_predicts_what_we_measured(exporter, tmp_path / "export", vllm)


@pytest.mark.parametrize("family", ["gemma4", "granitemoehybrid", "nemotron_h", "qwen3_5", "qwen3_next"])
def test_fp8_block_loads_with_its_narrow_layers_in_16_bits(family, source, vllm, tmp_path):
    exporter = export(source(family), tmp_path / "export", "recipe=fp8_block")
    assert_vllm_loads_what_we_wrote(exporter.plan, tmp_path / "export", vllm)


GRANITE = "granitemoehybrid"
DENSE_FP8 = ["recipe=ptpc_fp8", "recipe.exclude_layers=[*experts*]"]


def test_granite_without_mamba_is_served_rightly_only_with_vllms_names(source, vllm, tmp_path):
    folder = tmp_path / "export"
    exporter = export(source(GRANITE), folder, "recipe=ptpc_fp8", "recipe.exclude_layers=[*mamba*,*experts*]")
    assert_vllm_predicts_what_we_measured(exporter, folder, vllm)

    def forget_vllms_names(config):
        config = config["quantization_config"]
        config["exclude"] = [name for name in config["exclude"] if ".mixer." not in name]

    edit_json(folder / "config.json", forget_vllms_names)
    assert "mixer.in_proj in the config" in text_of(format_named("quark").check(folder, None, VLLM, 1, None).faults)
    with pytest.raises(AssertionError, match="assert tensor"):
        assert_vllm_predicts_what_we_measured(exporter, folder, vllm)


@pytest.mark.parametrize(
    ("family", "layers"), [(GRANITE, "*in_proj:mxfp4,*shared_mlp:mxfp4"), ("phi3", "*qkv_proj:fp8,*gate_up_proj:fp8")]
)
def test_layers_that_take_no_override_take_another_scheme_together(family, layers, source, vllm, tmp_path):
    words = ["recipe=ptpc_fp8", f"recipe.layers={{{layers}}}"]
    exporter = export(source(family), tmp_path / "export", *words)
    assert_vllm_loads_what_we_wrote(exporter.plan, tmp_path / "export", vllm)


def test_granite_on_two_gpus_loads_with_a_scale_for_each_row(source, vllm, tmp_path):
    exporter = export(source(GRANITE), tmp_path / "fp8", *DENSE_FP8, "tp=2")
    assert_vllm_predicts_what_we_measured(exporter, tmp_path / "fp8", vllm, tp=2)


def test_this_vllm_still_fuses_names_before_it_renames_kv_scales(source, vllm, tmp_path):
    """When this fails, `rename_before_fusing` in vllm_modules.py can go, and its sentence in docs/hardware.md."""
    export(source("gemma2"), tmp_path / "export", "recipe=fp8")
    assert "'QKVParallelLinear' object has no attribute" in vllm("load", tmp_path / "export")["error"]


def test_this_vllms_rotary_kernel_is_still_wrong_for_lfm2(source, vllm):
    """When this fails, `rotate_heads_in_torch` in vllm_modules.py can go, and its sentence in docs/hardware.md."""
    with_kernel = vllm("predict", source("lfm2"), tokens=TOKENS, rotary_in_torch=False)["logprobs"]
    in_torch = vllm("predict", source("lfm2"), tokens=TOKENS)["logprobs"]
    assert (torch.tensor(with_kernel) - torch.tensor(in_torch)).abs().mean() > 0.1
