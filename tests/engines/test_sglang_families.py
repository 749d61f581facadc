"""Every model type's exports in SGLang's own classes and loader. SGLang is the judge of what conf/ says about it."""

import re
from fnmatch import fnmatchcase
from functools import cache

import pytest
import releases
import torch
from compressed import FORMAT, NO_KV
from family_runs import verdict_on
from helpers import edit_json, text_of
from in_engines import BATCHES, assert_every_tensor_has_a_parameter, layers_in, scheme_in, spell_as_released
from plans import exporter_for
from sglang_models import MODELS, save

from hyperquant.config import catalog
from hyperquant.formats import format_named
from hyperquant.model.engine_names import EngineNames, family_facts, module_of, reads_kv_scales
from hyperquant.model.family import families
from hyperquant.model.folder import read_folder
from hyperquant.planning.choices import in_fused_groups
from hyperquant.planning.rules import rejects_experts
from hyperquant.runtime.reader import read_tensors

pytestmark = pytest.mark.engines
SGLANG = catalog.engine("sglang")
QUARK, COMPRESSED = "quark", "compressed_tensors"
WORDS = {QUARK: ["gpu=mi355x"], COMPRESSED: ["gpu=h100", FORMAT]}
"""Each format is loaded as on a GPU that runs most of its schemes."""
OTHER_SCHEME = {QUARK: {"dense": "mxfp4", "experts": "mxfp4"}, COMPRESSED: {"dense": "int4_wo_32", "experts": "fp8"}}
KV_CACHE = "recipe.kv_cache=fp8"
KV_SCALE = re.compile(r"\.output_scale$|\.[kv]_scale$")

UNLOADABLE = ["jamba", "llama4_text", "mistral4"]
WITHOUT_A_CLASS = ["ernie4_5", "gpt_neox", "idefics3", "ministral", "nemotron", "seed_oss", "smollm3", "smolvlm"]
LOADED = {QUARK: [case for case in MODELS if case not in (*UNLOADABLE, "gpt_oss")]}
LOADED[COMPRESSED] = [case for case in LOADED[QUARK] if case not in WITHOUT_A_CLASS]
IN_EACH_FORMAT = [(case, stored_as) for stored_as, cases in LOADED.items() for case in cases]

UNREAD_PARAMETERS = re.compile(
    r"^draft\.(model\.embed_tokens|lm_head)$|^model\.layers\.\d+\.[qk]_norm$|\.post_layernorm$"
)
"""A draft takes these two from its target, and Falcon-H1 and MiniMax M3 have norms that are never called."""
UNREAD_TENSORS = re.compile(r"^model\.layers\.\d+\.(embed_tokens|shared_head\.head)\.weight$")
"""The copies that an MTP block holds of those two."""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda case, **changes: save(tmp_path_factory.mktemp(case), case, **changes))


def judged(folder, stored_as, *words):
    return verdict_on(folder, "engine=sglang", "recipe.device=cpu", *WORDS[stored_as], *words)


def accepted(folder, stored_as, *words):
    verdict = judged(folder, stored_as, *words)
    assert text_of(verdict.reasons) == ""
    return verdict.plan


def refused(folder, stored_as, reason, *words):
    verdict = judged(folder, stored_as, *words)
    assert reason in text_of(verdict.refusals)
    return verdict.plan


@pytest.fixture
def load(sglang, tmp_path):
    """load(plan) writes the plan's export, and gives its folder and SGLang's answer."""

    def write_and_load(plan, with_draft=True, **arguments):
        folder = tmp_path / "export"
        exporter_for(plan).write(BATCHES if plan.can_run else [], folder)
        edit_json(folder / "config.json", spell_as_released)
        with_draft = with_draft and has_draft(folder)
        with_kv_cache = bool(plan.selection.kv_layers)
        answer = sglang(plan.request.gpu.name, folder, with_draft=with_draft, with_kv_cache=with_kv_cache, **arguments)
        return folder, answer

    return write_and_load


def has_draft(folder):
    return any("mtp." in name or ".eh_proj." in name for name in read_folder(folder).tensors)


def assert_loaded_as_written(plan, folder, answer):
    assert "error" not in answer, f"{answer['error'][-3000:]} The last tensor was {answer.get('last_tensor')}."
    written = {layer.name: scheme for layer, scheme in plan.selection.stored.items()}
    modules = {}
    for name, module in answer["modules"].items():
        # The tiny Kimi K3 has no tower.
        is_lacking = not plan.anatomy.has_tower and name.startswith(("vision_tower", "mm_projector"))
        if layers_in(module) or not (is_lacking or UNREAD_PARAMETERS.search(name)):
            modules[name] = module
    for name, module in modules.items():
        layers = layers_in(module)
        assert {written.get(layer) for layer in layers or [None]} == {scheme_in(module["entry"])}, f"{name}: {layers}"
        for leaf in ("k_scale", "v_scale"):
            for tensor in module["parameters"].get(leaf, ()):
                assert tensor.endswith((f".{leaf}", f".{leaf[0]}_proj.output_scale")), f"{name}.{leaf} holds {tensor}"

    tensors = {name for name in read_folder(folder).tensors if not UNREAD_TENSORS.search(name)}
    if not any(name.startswith("draft.") for name in modules):
        tensors = {name for name in tensors if "mtp." not in name}
    assert_every_tensor_has_a_parameter(tensors, modules)


def assert_sglang_loads(plan, load):
    """Also asserts that `hyperquant verify` agrees."""
    folder, answer = load(plan, with_draft=plan.source.setting("model_type") in (*SGLANG.drafts, "kimi_k2"))
    assert_loaded_as_written(plan, folder, answer)
    assert faults_in(plan, folder) == ""
    return answer


def assert_sglang_fails(plan, load, sign):
    """The sign is in SGLang's error, or else in what `assert_loaded_as_written` holds against the loaded model."""
    folder, answer = load(plan)
    with pytest.raises(AssertionError, match=sign):
        assert_loaded_as_written(plan, folder, answer)
    assert faults_in(plan, folder)


def faults_in(plan, folder):
    report = format_named(plan.recipe.format.name).check(folder, None, SGLANG, 1, plan.request.gpu)
    return text_of(report.faults)


def groups_in(folder, stored_as):
    """The groups of layers that need one scheme in SGLang."""
    plan = judged(folder, stored_as).plan
    groups = in_fused_groups(plan.selection.schemes)
    if not family_facts(plan.source, plan.request.loader).rejected_shared_experts:
        return groups
    joined = {}
    for group in groups:
        key = group[0].block if group[0].role in ("experts", "shared_experts") else group
        joined[key] = joined.get(key, ()) + group
    return list(joined.values())


def mixture(folder, stored_as, scheme, first=None):
    """The words for this scheme, without the layers that SGLang rejects in it.

    With `first`, every other group from that one on is excluded too, and the rest get another scheme where they may.
    """
    engine = catalog.loader("sglang", stored_as)
    names = EngineNames(read_folder(folder), engine)
    excluded = []
    overrides = []
    for number, group in enumerate(groups_in(folder, stored_as)):
        modules = dict.fromkeys(map(module_of, group))
        other = OTHER_SCHEME[stored_as][max(layer.kind for layer in group)]
        is_its_turn = number % 2 == first and not names.needs_quantized(group[0])
        takes_other = not any(names.ignores_override(layer) or names.rejects(layer, other) for layer in group)
        takes_other &= not (group[0].expert and rejects_experts(read_folder(folder), other, engine))
        if first is not None and takes_other and not is_its_turn:
            overrides += [f"{module}:{other}" for module in modules]
        elif is_its_turn or any(names.rejects(layer, scheme) for layer in group):
            excluded += modules
    layers = ",".join(overrides)
    return [f"recipe.scheme={scheme}", f"recipe.exclude_layers=[{','.join(excluded)}]", f"recipe.layers={{{layers}}}"]


def test_each_model_type_has_a_tiny_model(source):
    tested = {read_folder(source(case)).full_type for case in MODELS}
    listed = {model_type for family in families().values() for model_type in family.model_types}
    # Kimi K3 is among the releases. They give the outer type alone, with the language model's keys beside it.
    assert listed - {part for full_type in tested for part in full_type.split("/")} - {"kimi_k3"} == {"qwen2_5_vl_text"}
    for stored_as in WORDS:
        assert set(catalog.loader("sglang", stored_as).kv_scales_in) <= tested


@pytest.mark.parametrize("case", LOADED[QUARK])
@pytest.mark.guard
def test_sglang_loads_every_tensor_of_the_recipe_fp8(case, source, load):
    plan = accepted(source(case), QUARK, "recipe=fp8", *mixture(source(case), QUARK, "fp8"))
    assert bool(plan.selection.kv_layers) == reads_kv_scales(plan.source, SGLANG)
    answer = assert_sglang_loads(plan, load)
    has_no_class = any(fnmatchcase(plan.source.full_type, pattern) for pattern in SGLANG.through_transformers)
    assert answer["class"].startswith("Transformers") == has_no_class == (case in WITHOUT_A_CLASS)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(("case", "stored_as"), IN_EACH_FORMAT)
def test_sglang_picks_the_scheme_that_we_wrote_in_a_mixture(case, stored_as, first, source, load):
    """Between them, the two mixtures exclude and override each layer. In compressed-tensors they ask for a KV cache."""
    words = mixture(source(case), stored_as, "ptpc_fp8", first)
    plan = accepted(source(case), stored_as, *words, KV_CACHE if stored_as == COMPRESSED else NO_KV)
    assert_sglang_loads(plan, load)


@pytest.mark.parametrize(("case", "stored_as"), IN_EACH_FORMAT)
def test_sglang_loses_the_kv_scales_that_the_plan_leaves_out(case, stored_as, source, load):
    words = [*mixture(source(case), stored_as, "ptpc_fp8"), KV_CACHE]
    plan = accepted(source(case), stored_as, *words)
    if plan.selection.kv_layers:
        pytest.skip("the plan keeps them")
    in_attention = [layer for layer in plan.anatomy.layers if layer.role == "attention"]
    cached = ",".join(layer.name for layer in in_attention if layer.projection in ("k", "v", "qkv", "kv_b"))
    if not cached:
        pytest.skip("there is no layer to take them from")
    plan = refused(source(case), stored_as, "KV-cache scales", *words, f"recipe.template.kv_layers=[{cached}]")

    folder, answer = load(plan, with_draft=False)
    assert "does not read KV-cache scales" in faults_in(plan, folder)
    if "error" in answer:
        assert KV_SCALE.search(answer.get("last_tensor", "")) or "_scale'" in answer["error"], answer["error"]
        return
    held = {name: module["parameters"] for name, module in answer["modules"].items()}
    if plan.source.blocks_sharing_kv:
        # Such a block would read, with a scale of 1, a cache that an earlier block has written with its own.
        assert held[f"language_model.layers.{plan.source.blocks_sharing_kv[0]}.self_attn.attn"]["k_scale"] == []
    else:
        assert any(map(KV_SCALE.search, read_folder(folder).tensors))
        assert not any(parameters.get("k_scale") for parameters in held.values())


@pytest.mark.parametrize("case", ["llama", "gemma3", "nemotron_h"])
def test_kv_scales_load_where_attention_is_excluded(case, source, load):
    plan = accepted(source(case), QUARK, "recipe=fp8", "recipe.exclude_layers=[attention]")
    assert plan.selection.kv_layers
    assert_sglang_loads(plan, load)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return cache(lambda name: releases.save(tmp_path_factory.mktemp("release"), name))


@pytest.mark.parametrize("layers", ["[experts]", "[experts,mtp]", "[mtp]"])
@pytest.mark.parametrize("name", releases.WITH_A_DRAFT)
def test_sglang_loads_what_is_kept_and_a_draft_head_as_released_or_quantized(name, layers, release, load):
    if (name, layers) == ("Qwen3.5-397B-A17B", "[mtp]"):
        pytest.skip("the plan refuses to leave its experts unquantized")
    layers = layers.replace("experts,", "mlp,") if name.startswith("MiMo") else layers
    scheme = "ptpc_fp8" if name.startswith("MiMo") else "mxfp4"
    if name.startswith("GLM-4"):
        layers = layers.replace("experts", "experts,shared_experts")
    assert_sglang_loads(
        accepted(release(name), QUARK, f"recipe.scheme={scheme}", f"recipe.include_layers={layers}"), load
    )


@pytest.mark.parametrize(
    "name",
    [
        "DeepSeek-V3",
        "DeepSeek-V4-Flash",
        "GLM-5.2-FP8",
        "Kimi-K2.5",
        "Kimi-K3",
        "MiniMax-M2.5",
        "MiniMax-M3",
        "Qwen3.5-397B-A17B",
    ],
)
def test_sglang_loads_a_release_with_experts_in_mxfp4_and_attention_in_fp8(name, release, load):
    assert_sglang_loads(accepted(release(name), QUARK, releases.MXFP4), load)


SCHEMES = [(stored_as, scheme) for stored_as in WORDS for scheme in catalog.formats()[stored_as].schemes]


@pytest.mark.parametrize("layers", ["mlp", "experts"])
@pytest.mark.parametrize(("stored_as", "scheme"), SCHEMES)
def test_sglang_loads_each_scheme_that_the_plan_accepts(stored_as, scheme, layers, source, load):
    case = {"mlp": "qwen2", "experts": "qwen2_moe"}[layers]
    verdict = judged(source(case), stored_as, f"recipe.scheme={scheme}", f"recipe.include_layers=[{layers}]")
    if verdict.refusals:
        pytest.skip("the plan refuses it")
    assert_sglang_loads(verdict.plan, load)


EXPERTS_ALONE = "recipe.include_layers=[experts]"
FAILURES = [
    # The case, the format, the words, a part of the plan's reason, and the sign of the failure in SGLang.
    ("jamba", QUARK, [], "cannot load jamba", "has no SGlang implementation"),
    ("llama4_text", QUARK, ["recipe.scheme=fp8"], "cannot load llama4_text", "experts"),
    ("mistral4", QUARK, [], "cannot load mistral3/mistral4", "cannot find a corresponding model"),
    *[(case, COMPRESSED, [], "from transformers' code", "Unable to find matching target") for case in WITHOUT_A_CLASS],
    ("deepseek_v3", QUARK, ["recipe.scheme=fp8"], "q_a_proj", "no parameter takes .*kv_a_proj_with_mqa.weight_scale"),
    ("deepseek_v3", COMPRESSED, ["recipe.scheme=fp8"], "q_a_proj", "loaded_weight.shape"),
    ("deepseek_v3", COMPRESSED, ["recipe.layers={*_a_proj*:nvfp4}"], "q_a_proj", "loaded_weight.shape"),
    ("deepseek_v3", QUARK, ["recipe.layers={attention:int4_wo_32}"], "q_a_proj", "Sizes of tensors must match"),
    ("deepseek_v2", COMPRESSED, ["recipe.layers={attention:nvfp4}"], "kv_b_proj", "has no attribute 'weight'"),
    ("deepseek_v2", COMPRESSED, ["recipe.layers={attention:mxfp4}"], "kv_b_proj", "has no attribute 'weight'"),
    ("deepseek_v2", COMPRESSED, ["recipe.layers={attention:uint4_wo_32}"], "kv_b_proj", "symmetric"),
    ("deepseek_v4", QUARK, ["recipe.scheme=fp8"], "wq_a", "wq_a.weight_scale"),
    ("deepseek_v4", COMPRESSED, ["recipe.layers={attention:mxfp4}"], "wkv", "wqkv_a"),
    ("falcon_h1", QUARK, [], "mamba.in_proj", "KeyError: .*mamba.in_proj"),
    ("gemma4", QUARK, [], "layers.2.self_attn.q_proj", "different quantization schemes"),
    ("gpt_oss", QUARK, ["recipe.include_layers=[attention]"], "self_attn", "self_attn|experts"),
    ("gpt_oss", QUARK, [EXPERTS_ALONE], "the experts of gpt_oss", "w2_weight_bias"),
    ("gpt_oss", QUARK, [EXPERTS_ALONE, "recipe.scheme=mxfp4"], "the experts of gpt_oss", "requires the AITER runner"),
    ("gpt_oss", COMPRESSED, [EXPERTS_ALONE], "the experts of gpt_oss", "experts"),
    ("kimi_k25", QUARK, [], "shared_experts", "no attribute 'quantization_config'"),
    ("llama", QUARK, ["recipe.scheme=mxfp8"], "drops the scales", "no parameter takes .*weight_scale_inv"),
    ("qwen3_next", QUARK, ["recipe.layers={mixer:fp8_block}"], "in_proj_ba", "not divisible"),
    ("qwen3_vl", QUARK, ["recipe.layers={mlp:mxfp4}"], "reads one scheme", "AssertionError"),
    ("qwen3_5_moe", QUARK, ["recipe.exclude_layers=[*layers.0.mlp]"], "unquantized", "layers.1.mlp.experts"),
    ("qwen2", COMPRESSED, ["recipe.scheme=mxfp8"], "only on Intel's GPUs", "mxfp8|MXFP8"),
    ("qwen2_moe", COMPRESSED, ["recipe.scheme=uint4_wo_32"], "zero points", "must match the size"),
    ("qwen2_moe", COMPRESSED, ["recipe.layers={experts:int4_wo_32}"], "beside ptpc_fp8", "only pack-quantized"),
    ("qwen2_moe", COMPRESSED, ["recipe.scheme=mxfp4"], "MXFP4 experts", "w2_weight_packed"),
]


@pytest.mark.parametrize(("case", "stored_as", "words", "reason", "sign"), FAILURES)
def test_sglang_fails_on_what_the_plan_refuses(case, stored_as, words, reason, sign, source, load):
    assert_sglang_fails(refused(source(case), stored_as, reason, *words), load, sign)


SHARED_EXPERTS = {
    "excluded": "recipe.exclude_layers=[shared_experts]",
    "partly excluded": "recipe.exclude_layers=[*shared*down_proj]",
    "quantized alone": "recipe.exclude_layers=[experts]",
    "in another scheme": "recipe.layers={experts:fp8}",
}


@pytest.mark.parametrize("difference", SHARED_EXPERTS)
@pytest.mark.parametrize("stored_as", WORDS)
@pytest.mark.parametrize("case", ["deepseek_v3", "glm4_moe", "qwen3_next"])
def test_shared_experts_differ_from_the_routed_ones_only_where_they_load(case, stored_as, difference, source, load):
    # SGLang fuses DeepSeek's only where there are as many as in the release.
    sizes = {"n_routed_experts": 256, "moe_intermediate_size": 32} if case == "deepseek_v3" else {}
    verdict = judged(source(case, **sizes), stored_as, SHARED_EXPERTS[difference])
    if not verdict.refusals:
        assert_sglang_loads(verdict.plan, load)
    elif difference != "quantized alone" or case == "glm4_moe" or (case, stored_as) == ("qwen3_next", QUARK):
        # The plan refuses the other cases too, though SGLang would load them: in compressed-tensors it does not fuse
        # these, and nor does it where the shared experts of DeepSeek's draft head are excluded.
        assert f"they are {difference}" in text_of(verdict.refusals)
        assert_sglang_fails(verdict.plan, load, "experts|quant_config|expand")


def test_sglang_reorders_the_rows_of_llama_4s_queries_but_not_their_scales(source, load):
    plan = refused(source("llama4"), QUARK, "self_attn.k_proj")
    layer = "language_model.model.layers.0.self_attn"
    folder, answer = load(plan, values_of=[f"{layer}.qkv_proj.weight", f"{layer}.qkv_proj.weight_scale"])
    stored = read_tensors(read_folder(folder), [f"{layer}.q_proj.weight", f"{layer}.q_proj.weight_scale"])
    weights, scales = (torch.tensor(values)[:128] for values in answer["values"].values())
    assert not torch.equal(weights, stored[f"{layer}.q_proj.weight"].float())
    assert torch.equal(scales.flatten(), stored[f"{layer}.q_proj.weight_scale"].float().flatten())


def test_sglang_still_takes_the_mtp_head_of_qwen3_next_for_quantized(source, load):
    """Its layers have the names of the first block's. When this fails, the sentence in docs/serving.md can go."""
    plan = accepted(source("qwen3_next"), QUARK)
    with pytest.raises(AssertionError, match=r"draft\.model\.layers\.0"):
        assert_loaded_as_written(plan, *load(plan))
