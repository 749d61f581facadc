"""Which layers a recipe's patterns select."""

import pytest
from helpers import text_of


def test_a_pattern_that_matches_nothing_names_the_nearest_layers(verdict):
    mistakes = text_of(verdict("recipe.exclude_layers=[*dwon_proj]", "recipe.layers={*norm:int8}").mistakes)
    assert "'*dwon_proj' matches no layer of the model. The nearest layers are model.layers.*.mlp.down_proj" in mistakes
    assert "'*norm' matches no layer" in mistakes


def test_it_is_a_warning_when_the_recipes_own_model_was_replaced(verdict):
    found = verdict("recipe=granite_fp8")
    assert found.reasons == []
    assert "'*router.*' matches no layer" in found.warnings[0]
    assert found.plan.recipe.exclude_layers == ("*lm_head*",)


@pytest.mark.slow
def test_patterns_match_tensors_modules_and_transformers_names(verdict):
    assert verdict("recipe=granite_fp8", model_type="granitemoehybrid").warnings == []
    for pattern in ("*.w?", "*mlp.experts*", "*block_sparse_moe", "*experts.*.weight"):
        plan = verdict(f"recipe.exclude_layers=[{pattern}]", model_type="mixtral").plan
        assert {layer.role for layer in plan.selection.schemes} == {"attention"}


@pytest.mark.parametrize("pattern", ["*", "model", "*_proj"])
def test_nothing_left_to_quantize_is_a_mistake(pattern, verdict):
    assert "Nothing is left to quantize" in text_of(verdict(f"recipe.exclude_layers=[{pattern}]").mistakes)


@pytest.mark.parametrize(
    ("pattern", "hint"),
    [
        ("*qproj", "The nearest layers are model.layers.*.self_attn.q_proj."),
        ("*atention", "Did you mean the role attention, with no * around it?"),
        ("*experts", "The model has no experts."),
        ("*banana", "Its layers' names end in down_proj, gate_proj, up_proj, k_proj, o_proj, q_proj, v_proj, lm_head."),
    ],
)
def test_only_related_layers_are_offered(pattern, hint, verdict):
    assert [problem.fix for problem in verdict(f"recipe.exclude_layers=[{pattern}]").mistakes] == [hint]
