"""Each family's file is true of transformers' model of that family."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
from family_runs import (
    assert_same_logits,
    load_in_transformers,
    rotated_whole,
    streamed,
    transformers_logits,
    verdict_on,
)
from helpers import text_of
from tiny_families import FAMILIES, IMAGE_TOKEN, VARIANTS, save_family

from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.family import families
from hyperquant.model.folder import read_folder
from hyperquant.model.scaling import fixed_readers, norm_before_experts, scaling_groups
from hyperquant.runtime.source_check import check_architecture

CASES = {name: (name, {}) for name in FAMILIES} | VARIANTS
TOKENS_WITH_AN_IMAGE = torch.tensor([[0, 5, 382, *[IMAGE_TOKEN] * 4, 383, 6, 7, 8]])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """source("gpt_oss") has a tiny model's folder, in FP32, its family, and transformers' logits from it."""

    @cache
    def make(case):
        name, changes = CASES[case]
        folder = save_family(tmp_path_factory.mktemp(name), name, torch.float32, **changes)
        return SimpleNamespace(folder=folder, family=families()[name], logits=transformers_logits(folder))

    return make


def test_every_family_has_a_tiny_model_and_every_model_type_one_family():
    assert FAMILIES.keys() == families().keys()
    model_types = [model_type for family in families().values() for model_type in family.model_types]
    assert len(model_types) == len(set(model_types))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_streamed_forward_pass_equals_transformers(case, source):
    assert_same_logits(streamed(source(case).folder)[0], source(case).logits)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_sound_model_gets_no_refusal_no_guess_and_no_warning(case, source):
    verdict = verdict_on(source(case).folder)
    assert (verdict.reasons, verdict.warnings) == ([], [])
    assert verdict.plan.anatomy.family.parts == source(case).family.parts
    warnings = []
    check_architecture(verdict.plan, SimpleNamespace(warn=warnings.append))
    assert warnings == []


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_rotation_and_balance_leave_the_logits_or_the_file_says_why_they_cannot_run(case, source):
    model = source(case)
    verdict = verdict_on(model.folder, "recipe.algorithm=rotation")
    reasons = [model.family.no_rotation, *model.family.no_rotation_with.values()]
    algorithms = ["rotation", "balance"]
    if verdict.mistakes:
        assert any(reason and reason in text_of(verdict.mistakes) for reason in reasons)
        algorithms = ["balance"]
    else:
        assert model.family.no_rotation is None
    logits, balanced = streamed(model.folder, *algorithms)
    assert_same_logits(logits, model.logits)
    assert balanced


def not_smoothed_in(folder):
    """The names of the layers whose columns take no factor."""
    anatomy = anatomy_of(read_folder(folder))
    schemes = {layer: "fp8" for layer in anatomy.layers if layer.is_quantized_by_default}
    left_out = set(schemes)
    for block in range(len(anatomy.blocks)):
        for group in scaling_groups(anatomy.layers_in(block), schemes):
            left_out -= set(group.readers)
        group = norm_before_experts(anatomy.layers_in(block))
        if group and not fixed_readers(group, schemes, kept=()):
            left_out -= set(group.readers)
    return {layer.name for layer in left_out}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_the_file_gives_a_reason_if_and_only_if_smoothing_leaves_out_a_layer(name, source):
    cases = [case for case, (family, _) in CASES.items() if family == name]
    assert any(not_smoothed_in(source(case).folder) for case in cases) == bool(source(name).family.not_smoothed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "left_out"),
    [
        ("deepseek_v3", set()),
        ("falcon_h1", {"out_proj"}),
        ("falcon_h1 with a gated norm", set()),
        ("gpt_neox", {"dense_4h_to_h"}),
        ("granitemoehybrid", set()),
        ("nemotron_h", set()),
        ("nemotron_h with latent experts", {"fc1_latent_proj", "fc2_latent_proj", "up_proj"}),
    ],
)
def test_smoothing_leaves_out_only_what_the_architecture_rules_out(case, left_out, source):
    assert {name.rpartition(".")[2] for name in not_smoothed_in(source(case).folder)} == left_out


@pytest.mark.slow
def test_no_factor_passes_through_another_activation_than_the_squared_relu(tmp_path):
    folder = save_family(tmp_path / "gelu", "nemotron", torch.float32, hidden_act="gelu")
    assert_same_logits(streamed(folder, "balance")[0], transformers_logits(folder))


def image_for(name):
    """Random pixels that the tiny model's tower turns into four tokens."""
    grid = {"image_grid_thw": torch.tensor([[1, 4, 4]])}
    if name.startswith("qwen"):
        kinds = (TOKENS_WITH_AN_IMAGE == IMAGE_TOKEN).int()
        return {"pixel_values": torch.randn(16, 96), "mm_token_type_ids": kinds, **grid}
    if name.startswith("mistral"):
        return {"pixel_values": torch.randn(1, 3, 16, 16), "image_sizes": torch.tensor([[16, 16]])}
    if name == "minimax_m3":
        return {"pixel_values": torch.randn(16, 96), **grid}
    if name == "kimi_k25":
        return {"pixel_values": torch.randn(16, 3, 4, 4), **grid}
    shapes = {"idefics3": (1, 1, 3, 16, 16), "llama4": (1, 3, 16, 16), "llava": (1, 3, 8, 8)}
    return {"pixel_values": torch.randn(shapes[name])}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in FAMILIES if FAMILIES[name].vision and not families()[name].no_rotation]
)
@torch.no_grad()
def test_a_rotated_model_sees_the_same_image(name, source):
    theirs = load_in_transformers(source(name).folder)
    ours = rotated_whole(source(name).folder)
    # The skeleton leaves out the parts of a tower that transformers cuts from one tensor.
    empty = {key: theirs.get_parameter(key) for key, value in ours.named_parameters() if value.is_meta}
    ours.load_state_dict(empty, strict=False, assign=True)
    image = image_for(name)
    expected = theirs(TOKENS_WITH_AN_IMAGE, **image, use_cache=False).logits
    assert_same_logits(ours(TOKENS_WITH_AN_IMAGE, **image, use_cache=False).logits, expected)
    other = theirs(TOKENS_WITH_AN_IMAGE, **image_for(name), use_cache=False).logits
    assert not torch.allclose(other, expected, rtol=1e-3, atol=1e-3)
