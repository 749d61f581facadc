"""A layer that a recipe leaves alone keeps the codes and scales with which it was released."""

import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import releases
import tiny
import torch
from compressed import FORMAT
from family_runs import verdict_on
from helpers import ROOT, edit_json, edit_tensors, tensors_in, text_of
from plain_quark import export_with_quark, reload_with_quark
from plans import exporter_for, plan_of
from quantized_sources import save_release
from safetensors.torch import load_file
from tiny_families import save_family

import hyperquant
from hyperquant.core.units import in_bytes
from hyperquant.jobs.provenance import export_key
from hyperquant.model.expansion import expanded
from hyperquant.model.locate import open_model
from hyperquant.runtime.reader import by_layer, read_tensors

pytestmark = pytest.mark.slow

KEPT_AS = {
    "block_fp8": "fp8_block",
    "per_tensor_fp8": "fp8",
    "modelopt_fp8": "fp8",
    "compressed_tensor_fp8": "ptpc_fp8",
    "compressed_channel_fp8": "ptpc_fp8",
    "mxfp8": "mxfp8",
    "compressed_mxfp8": "mxfp8",
    "int4": "int4_wo_32",
    "int4_asymmetric": "uint4_wo_64",
    "compressed_mxfp4": "mxfp4_weight_only",
    "compressed_nvfp4": "nvfp4",
    "modelopt_nvfp4": "nvfp4",
}
ONE_LAYER = ["recipe=ptpc_fp8", "recipe.include_layers=[*layers.0.self_attn.o_proj]", "gpu=h100"]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    @cache
    def make(storage, family="mixtral"):
        folder = tmp_path_factory.mktemp(storage)
        return save_release(save_family(folder / "original", family, num_key_value_heads=4), folder, storage)[0]

    return make


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return releases.save(tmp_path_factory.mktemp("deepseek"), "DeepSeek-V3")


def export(source, *words):
    plan = plan_of(source, *words)
    exporter = exporter_for(plan)
    exporter.write([], Path("export"))
    assert exporter.verify(Path("export")).faults == ()
    return plan, Path("export").absolute()


def weights_of(folder, layers=()):
    checkpoint = expanded(open_model(str(folder)))
    return by_layer(read_tensors(checkpoint, checkpoint.tensors), layers)


def same_bits(first, second):
    return first.dtype == second.dtype and torch.equal(*(t.flatten().view(torch.uint8) for t in (first, second)))


@pytest.mark.parametrize("stored_as", [[], [FORMAT]], ids=["quark", "compressed"])
@pytest.mark.parametrize("storage", KEPT_AS)
def test_every_weight_that_is_left_alone_is_the_releases(storage, stored_as, release):
    plan, folder = export(release(storage), *ONE_LAYER, *stored_as)
    before, after = weights_of(release(storage)), weights_of(folder)

    assert set(plan.selection.kept.values()) == {KEPT_AS[storage]}
    assert len(plan.selection.kept) == 2 * (4 + 4 * 3) - 1
    for layer in plan.selection.kept:
        # Quark multiplies by the second scale where compressed-tensors divides, so a last bit may differ.
        tolerance = 2**-7 if "nvfp4" in storage else 0
        torch.testing.assert_close(after[layer.weight_name], before[layer.weight_name], rtol=tolerance, atol=0)


@pytest.mark.parametrize(
    "storage", ["compressed_channel_fp8", "compressed_mxfp8", "int4", "int4_asymmetric", "compressed_nvfp4"]
)
def test_in_the_releases_own_format_its_tensors_are_kept_bit_for_bit(storage, release):
    _, folder = export(release(storage), *ONE_LAYER, FORMAT)
    before, after = tensors_in(release(storage)), tensors_in(folder)
    for name in before:
        assert "layers.0.self_attn.o_proj" in name or same_bits(before[name], after[name]), name


@pytest.mark.parametrize(("engine", "scale"), [("vllm", "weight_scale"), ("sglang", "weight_scale_inv")])
def test_deepseeks_attention_and_draft_head_stay_in_block_fp8(engine, scale, deepseek):
    plan, folder = export(deepseek, "recipe=mxfp4_moe", f"engine={engine}")
    before, after = tensors_in(deepseek), tensors_in(folder)
    left_alone = [name for name in before if not re.search(r"layers\.1\.mlp\.experts", name)]

    assert sum(name.endswith("_inv") for name in left_alone) == len(plan.selection.kept) > 30
    for name in left_alone:
        assert same_bits(before[name], after[name.replace("weight_scale_inv", scale)]), name


@pytest.mark.parametrize(
    ("family", "storage", "scheme"),
    [
        ("mixtral", "block_fp8", "fp8_block"),
        ("qwen3_vl_moe", "block_fp8", "fp8_block"),
        ("mixtral", "modelopt_fp8", "ptpc_fp8"),
        ("mixtral", "int4", "int4_wo_32"),
        ("mixtral", "compressed_mxfp4", "mxfp4"),
        ("gpt_oss", "gpt_oss", "mxfp4"),
    ],
)
def test_a_layer_is_not_rounded_again_to_the_grid_that_it_is_on(family, storage, scheme, release):
    words = ["recipe=mxfp4_moe", f"recipe.scheme={scheme}"]
    plan, folder = export(release(storage, family), *words)
    before, after = weights_of(release(storage, family), plan.anatomy.layers), weights_of(folder)
    for layer in plan.selection.schemes:
        assert torch.equal(before[layer.weight_name], after[layer.weight_name])


@pytest.mark.parametrize(
    ("storage", "words", "reason"),
    [
        ("modelopt_nvfp4", ["gpu=mi355x"], "nvfp4 is emulated on mi355x with vLLM"),
        ("int4_reordered", [], "cannot hold them as they are stored"),
        ("block_fp8_of_other_sizes", [], "cannot hold them as they are stored"),
        ("block_fp8", ["recipe.algorithm=rotation"], "the rotation changes their weights"),
        ("block_fp8", ["tp=2"], "fp8_block does not fit"),
    ],
)
def test_the_plan_says_what_is_widened_and_what_that_costs(storage, words, reason, release):
    verdict = verdict_on(release(storage), "recipe.include_layers=[experts]", "gpu=h100", *words)
    [warning, *others] = [warning for warning in verdict.warnings if "widens" in warning]
    source = verdict.plan.source
    names = [layer.tensor for layer in verdict.plan.anatomy.layers if layer.role == "attention"]
    added = sum(source.tensors[name].bytes for name in names) - sum(t.bytes for t in source.stored_for(names).values())

    assert (verdict.reasons, verdict.plan.selection.kept) == ([], {})
    assert reason in warning
    assert others or f"to BF16, which adds {in_bytes(added)}" in warning


def test_algorithms_leave_kept_layers_as_they_are(deepseek, text):
    words = ["recipe.include_layers=[mlp,experts]", "recipe.algorithm=[balance,gptq]", *text]
    after = tensors_in(hyperquant.run("mxfp4", "mi355x", model=deepseek, overrides=words).model_path)
    for name, tensor in tensors_in(deepseek).items():
        if "self_attn" in name or "input_layernorm" in name:
            assert same_bits(tensor, after[name.removesuffix("_inv")]), name


def test_a_search_may_leave_layers_as_they_were_released(deepseek, text):
    words = ["recipe.goal.max_kl=0.02", "recipe.algorithm=[]", *text]
    result = hyperquant.run("auto", "mi355x", model=deepseek, overrides=words)
    assert result.size.export_bytes < 1.01 * result.size.source_bytes
    assert result.search.frontier[-1].export_bytes < 1.01 * result.size.source_bytes


def test_gpus_that_keep_other_layers_do_not_share_an_export(release):
    plans = [plan_of(release("modelopt_nvfp4"), *ONE_LAYER, f"gpu={gpu}") for gpu in ("b200", "mi355x")]
    assert plans[0].weights_key != plans[1].weights_key
    assert export_key(plans[0]) != export_key(plans[1])


def test_a_releases_negative_scales_are_kept(release, tmp_path):
    """AutoRound gives a group the sign of its largest weight."""
    source = Path(shutil.copytree(release("int4"), tmp_path / "source"))
    name = "model.layers.1.self_attn.o_proj.weight"
    edit_tensors(source, lambda tensors: tensors[f"{name}_scale"][::2].neg_())
    assert torch.equal(weights_of(export(source, *ONE_LAYER)[1])[name], weights_of(source)[name])


MODELOPT = {
    "FP8_DEFAULT_CFG": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN_CFG": "ptpc_fp8",
    "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG": "fp8_block",
    "MXFP8_DEFAULT_CFG": "mxfp8",
    "NVFP4_DEFAULT_CFG": "nvfp4",
}


def test_model_optimizers_exports_are_read_as_it_decodes_them(model):
    pytest.importorskip("pulp", reason="Model-Optimizer needs a newer torch than the lowest that hyperquant allows.")
    source = model("mistral", num_key_value_heads=4)
    subprocess.run([sys.executable, ROOT / "tests/in_modelopt.py", source, "made", *MODELOPT], check=True)
    for config, scheme in MODELOPT.items():
        folder, theirs = Path("made", config).absolute(), load_file(f"made/{config}.safetensors")
        assert len(theirs) == 14
        for has_only_its_own_file in (False, True):
            if has_only_its_own_file:
                edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
            ours = weights_of(folder)
            assert ours.keys() == tensors_in(source).keys()
            assert all(torch.equal(ours[name], weight.bfloat16()) for name, weight in theirs.items()), config
        assert set(export(folder, *ONE_LAYER)[0].selection.kept.values()) == {scheme}


QUARKS = ["fp8", "ptpc_fp8", "int8", "uint4_wo_32", "int4_wo_128", "mxfp4", "mxfp6_e3m2", "nvfp4", "amdfp4", "int4_fp8"]


@pytest.mark.parametrize("scheme", QUARKS)
def test_quarks_own_export_is_a_source_with_the_weights_that_quark_gives_it(scheme, model):
    source = model("mistral")
    options = {"kv_cache_scheme": "fp8"} if scheme == "fp8" else {}
    folder = export_with_quark(source, Path("quark").absolute(), scheme, [list(range(3, 99))], **options)
    tiny.make_tokenizer().save_pretrained(folder)
    ours = weights_of(folder)
    assert ours.keys() == tensors_in(source).keys()

    layers = {name: it for name, it in reload_with_quark(folder).named_modules() if hasattr(it, "weight_quantizer")}
    assert len(layers) == 14
    for name, layer in layers.items():
        theirs = layer.weight_quantizer(layer.weight).bfloat16()
        # Quark computes in the scales' own type, and we round only once.
        torch.testing.assert_close(ours[f"{name}.weight"], theirs, rtol=2**-7, atol=0)

    plan, kept = export(folder, *ONE_LAYER, "allow_emulated=true")
    before, after = tensors_in(folder), tensors_in(kept)
    assert len(plan.selection.kept) == (0 if scheme in ("amdfp4", "int4_fp8") else 13)
    for layer in plan.selection.kept:
        for name in (name for name in after if name.startswith(f"{layer.name}.")):
            assert same_bits(before[name], after[name]), name


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "qwen3_5_moe"])
def test_our_own_export_of_stacked_experts_is_a_source(family, tmp_path, text):
    (save_family(tmp_path / "source", family) / "README.md").write_text("The first card.")
    first = hyperquant.run("ptpc_fp8", "mi355x", model=tmp_path / "source", overrides=text)
    second = hyperquant.run("mxfp4_moe", "mi355x", model=first.model_path, overrides=text)
    assert 0 < second.fidelity.kl < 0.2
    assert second.size.export_bytes < first.size.export_bytes
    assert Path(second.model_path, "README.source.source.md").read_text() == "The first card."


@pytest.mark.parametrize("storage", ["modelopt_fp8", "modelopt_nvfp4"])
def test_a_released_input_scale_of_one_is_not_taken_for_a_missed_calibration(storage, release, tmp_path):
    source = Path(shutil.copytree(release(storage), tmp_path / "source"))
    name = "model.layers.1.self_attn.o_proj.input_scale"
    edit_tensors(source, lambda tensors: tensors[name].fill_(1))
    tensors = tensors_in(export(source, *ONE_LAYER)[1])
    assert float(tensors.get(name, tensors.get(f"{name}_2"))) == pytest.approx(1)


def test_kept_layers_have_their_share_of_the_loss_and_their_flags_in_the_serve_command(release, text):
    words = ["recipe.include_layers=[attention]", *text]
    in_mxfp4 = hyperquant.run("mxfp4", "mi355x", model=release("block_fp8").with_name("original"), overrides=text)
    result = hyperquant.run("ptpc_fp8", "h100", model=in_mxfp4.model_path, overrides=words)
    assert "--moe-backend marlin" in result.serve_command

    result = hyperquant.run("mxfp4_moe", "mi355x", model=release("block_fp8"), overrides=text)
    assert all(loss.kl > 0 for loss in result.losses.groups)
    assert {loss.role for loss in result.losses.groups} == {"attention", "experts"}


def test_a_layer_that_an_adapter_changes_is_widened_and_the_others_are_kept(release, tmp_path):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(release("block_fp8").with_name("expansion"))
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    words = ["recipe=mxfp4_moe", f"recipe.base_model={release('block_fp8')}"]

    plan, _ = export(tmp_path / "adapter", *words)
    assert {layer.leaf for layer in plan.selection.kept} == {"q_proj", "k_proj", "v_proj"}
    assert "since the adapter changes their weights" in text_of(verdict_on(tmp_path / "adapter", *words).warnings)
