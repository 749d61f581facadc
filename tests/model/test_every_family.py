"""Each family's file is true of transformers' model of that family."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
from family_runs import streamed, transformers_logits, verdict_on
from helpers import text_of
from tiny_families import FAMILIES, save_family

from hyperquant.model.family import families
from hyperquant.runtime.source_check import check_architecture

every_family = pytest.mark.parametrize("name", FAMILIES)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """source("gpt_oss") has the folder of a tiny model in FP32, and the logits that transformers gets from it."""

    @cache
    def make(name, **changes):
        folder = save_family(tmp_path_factory.mktemp(name), name, torch.float32, **changes)
        return SimpleNamespace(folder=folder, logits=transformers_logits(folder))

    return make


def assert_same_logits(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)


def test_every_family_has_a_tiny_model_and_every_model_type_one_family():
    assert FAMILIES.keys() == families().keys()
    model_types = [model_type for family in families().values() for model_type in family.model_types]
    assert len(model_types) == len(set(model_types))


@pytest.mark.slow
@every_family
def test_the_streamed_forward_pass_equals_transformers(name, source):
    assert_same_logits(streamed(source(name).folder)[0], source(name).logits)


@pytest.mark.slow
@every_family
def test_a_sound_model_gets_no_refusal_no_guess_and_no_warning(name, source):
    verdict = verdict_on(source(name).folder)
    assert (verdict.reasons, verdict.warnings) == ([], [])
    assert verdict.plan.anatomy.family.parts == families()[name].parts
    warnings = []
    check_architecture(verdict.plan, SimpleNamespace(warn=warnings.append))
    assert warnings == []


@pytest.mark.slow
@every_family
def test_balance_leaves_the_logits_and_the_file_explains_each_layer_that_it_cannot_reach(name, source):
    logits, changed = streamed(source(name).folder, "balance")
    assert_same_logits(logits, source(name).logits)
    assert changed
    selected = verdict_on(source(name).folder).plan.selection.schemes
    if any(layer.weight_name not in changed for layer in selected if layer.role != "experts"):
        assert families()[name].not_smoothed


@pytest.mark.slow
@every_family
def test_rotation_leaves_the_logits_or_is_refused_with_the_files_reason(name, source):
    reason = families()[name].no_rotation
    if reason:
        assert reason in text_of(verdict_on(source(name).folder, "recipe.algorithm=rotation").mistakes)
    else:
        logits, changed = streamed(source(name).folder, "rotation")
        assert_same_logits(logits, source(name).logits)
        assert changed
