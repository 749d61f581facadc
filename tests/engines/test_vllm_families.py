"""Every family's exports in vLLM's own model classes. vLLM is the judge of the names in the families' files."""

import re
from functools import cache

import pytest
import torch
from compressed import FORMAT
from helpers import edit_json, edit_tensors, text_of
from plans import exporter_for, plan_of
from tiny_families import FAMILIES, VARIANTS, save_family

from hyperquant.config import catalog
from hyperquant.formats import format_named
from hyperquant.formats.compressed_tensors import groups
from hyperquant.formats.declared import name_of
from hyperquant.formats.quark.check import check_checkpoint
from hyperquant.formats.quark.declaration import scheme_of
from hyperquant.model.engine_names import EngineNames, module_of
from hyperquant.model.family import families
from hyperquant.model.folder import read_folder
from hyperquant.planning.choices import in_fused_groups
from hyperquant.planning.rules import rejects_experts

pytestmark = pytest.mark.engines
VLLM = catalog.engine("vllm")
KV_CACHE = "recipe.kv_cache=fp8"
TOKENS = [0, *range(200, 260)]
BATCHES = [[list(range(3, 120))]]

OPTIONAL = ("q_scale", "k_scale", "v_scale", "prob_scale", "zero_point")
"""The parameters that vLLM has defaults for."""
UNUSED = re.compile(r"language_model\.layers\.[23]\.self_attn\.[kv]_(proj|norm)\.weight$|post_layernorm")
"""Never read: the keys and values of Gemma 4's blocks that share earlier ones, and LLaVA's tower's last norm."""

MODELS = {name: (name, {}) for name in FAMILIES}
MODELS["gemma4_moe"] = VARIANTS["gemma4 with experts"]
MODELS["nemotron_h_latent"] = VARIANTS["nemotron_h with latent experts"]
# vLLM takes only the rates and the heads' sizes of the release.
RATES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
MODELS["deepseek_v4"] = ("deepseek_v4", {"compress_rates": RATES, "head_dim": 512, "index_head_dim": 128})
LATENT_SIZES = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
for name in ("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_k25"):
    MODELS[name] = (name, LATENT_SIZES)
for name in ("qwen3_5", "qwen3_5_moe", "qwen3_next"):
    MODELS[name] = (name, {"linear_key_head_dim": 128, "linear_value_head_dim": 128})
MODELS["llama4"] = ("llama4", {"attention_chunk_size": 128})

# The families' files say how far each is checked, and the manual repeats it.
MATCHED = [case for case, (name, _) in MODELS.items() if families()[name].checked_in_vllm.depth != "none"]
COMPARED = [case for case, (name, _) in MODELS.items() if families()[name].checked_in_vllm.depth == "log-probabilities"]

REFUSED = [("deepseek_v4", "fp8"), ("gpt_oss", "nvfp4"), ("gpt_oss", "uint4_wo_32"), ("llama4", "uint4_wo_32")]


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


def spell_as_released(config):
    """vLLM reads these configs only as their makers wrote them, and transformers saves them otherwise."""
    if config["model_type"] == "phimoe":
        # Under transformers' spelling, vLLM would run transformers' class and not its own.
        config["architectures"] = ["PhiMoEForCausalLM"]
    if config["model_type"] == "deepseek_v4":
        for key in ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters"):
            del config[key]
        config["rope_scaling"] = {"type": "yarn", "factor": 1, "original_max_position_embeddings": 512}
        config |= {"compress_ratios": [0, 4, 128], "num_hash_layers": 1, "topk_method": "noaux_tc"}
    if config["model_type"] == "kimi_k25":
        config["architectures"] = ["KimiK25ForConditionalGeneration"]
        tower = config["vision_config"]
        for key in ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"):
            tower[f"vt_{key}"] = tower[key]
        for key in ("pos_emb_height", "pos_emb_width", "pos_emb_time"):
            tower[f"init_{key}"] = tower[key]
        tower |= {"mm_hidden_size": tower["hidden_size"], "text_hidden_size": config["text_config"]["hidden_size"]}


def groups_of(folder):
    return in_fused_groups(plan_of(folder, "recipe=ptpc_fp8").selection.schemes)


def mixture(folder, first, scheme="mxfp4", engine=VLLM):
    """The words that exclude every other group of layers, from the `first` on, and give the rest another scheme."""
    engine_names = EngineNames(read_folder(folder), engine)
    excluded = []
    overrides = []
    for number, group in enumerate(groups_of(folder)):
        modules = dict.fromkeys(map(module_of, group))
        is_rejected = group[0].expert and rejects_experts(read_folder(folder), scheme, engine)
        if is_rejected or (number % 2 == first and not engine_names.needs_quantized(group[0])):
            excluded += modules
        elif not engine_names.ignores_override(group[0]):
            overrides += [f"{module}:{scheme}" for module in modules]
    return [f"recipe.exclude_layers=[{','.join(excluded)}]", f"recipe.layers={{{','.join(overrides)}}}"]


def export(folder, destination, *words):
    exporter = exporter_for(plan_of(folder, "allow_emulated=true", *words))
    exporter.write(BATCHES, destination)
    return exporter


def layers_in(module):
    """The checkpoint's modules whose weights vLLM has put into this module of its own."""
    found = set()
    for tensors in module["parameters"].values():
        found.update(name.rpartition(".")[0] for name in tensors if name.endswith((".weight", ".weight_packed")))
    return found


def assert_vllm_loads_what_we_wrote(plan, folder, vllm):
    tensors = read_folder(folder).tensors
    with_draft = any(name.startswith("mtp.") or ".eh_proj." in name for name in tensors)
    edit_json(folder / "config.json", spell_as_released)
    answer = vllm("modules", folder, with_draft=with_draft)
    assert "error" not in answer, answer["error"][-3000:]
    modules = answer["modules"]
    assert_same_schemes(plan, modules)
    assert_every_tensor_has_a_parameter(set(tensors), modules)
    assert text_of(format_named(plan.recipe.format.name).check(folder, None, VLLM, 1, None).faults) == ""


def scheme_in(entry):
    if entry and "targets" in entry:
        return name_of(groups.scheme_of(groups.Group(**entry), "dense"))
    return name_of(scheme_of(entry or {}))


def assert_same_schemes(plan, modules):
    written = {layer.name: scheme for layer, scheme in plan.selection.schemes.items()}
    group_of = {}
    for group in in_fused_groups(plan.selection.schemes):
        for layer in group:
            group_of[layer.name] = {member.name for member in group}

    for name, module in modules.items():
        chosen = scheme_in(module["entry"])
        layers = layers_in(module)
        assert {written.get(layer) for layer in layers or [None]} == {chosen}, f"{name} holds {layers}"
        for layer in layers & written.keys():
            assert group_of[layer] == layers, f"{name} fuses other layers than the family's file says"


def assert_every_tensor_has_a_parameter(tensors, modules):
    empty = []
    for name, module in modules.items():
        for leaf, held in module["parameters"].items():
            tensors -= set(held)
            if not held and not leaf.endswith(OPTIONAL):
                empty.append(f"{name}.{leaf}")
    lost = sorted(tensors - set(filter(UNUSED.search, tensors)))
    assert not lost, f"no parameter takes {lost}"
    assert not empty, f"no tensor fills {empty}"


@pytest.mark.parametrize("family", MATCHED)
@pytest.mark.parametrize("case", ["even", "fp8", "odd", "nvfp4", "uint4_wo_32"])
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
    exporter = export(source("qwen2_moe"), tmp_path / "export", *words)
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
    assert "mixer.in_proj in the config" in text_of(check_checkpoint(folder, None, VLLM, 1, None).faults)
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
    """When this fails, `rename_before_fusing` in vllm_modules.py can go, and its sentence in docs/verification.md."""
    export(source("gemma2"), tmp_path / "export", "recipe=fp8")
    assert "'QKVParallelLinear' object has no attribute" in vllm("load", tmp_path / "export")["error"]


def test_this_vllms_rotary_kernel_is_still_wrong_for_lfm2(source, vllm):
    """When this fails, `rotate_heads_in_torch` in vllm_modules.py can go, and its sentence in docs/verification.md."""
    with_kernel = vllm("predict", source("lfm2"), tokens=TOKENS, rotary_in_torch=False)["logprobs"]
    in_torch = vllm("predict", source("lfm2"), tokens=TOKENS)["logprobs"]
    assert (torch.tensor(with_kernel) - torch.tensor(in_torch)).abs().mean() > 0.1
