"""The layers that fp8_block does not fit stay in 16 bits, unless they are most of the model."""

import pytest
from family_runs import verdict_on
from helpers import text_of
from tiny_families import save_family

pytestmark = pytest.mark.slow
WIDE_KEYS = {"num_key_value_heads": 4}


def left_in_16_bits(plan):
    layers = [layer for layer in plan.anatomy.layers if layer.is_quantized_by_default]
    return {layer.leaf for layer in layers if layer not in plan.selection.schemes}


@pytest.mark.parametrize(
    ("name", "left"),
    [("qwen3_5", {"in_proj_a", "in_proj_b"}), ("granitemoehybrid", {"in_proj"}), ("llama", set())],
)
def test_narrow_layers_stay_with_a_warning_and_the_recipe_records_it(name, left, tmp_path):
    source = save_family(tmp_path / name, name, **WIDE_KEYS)
    verdict = verdict_on(source, recipe="fp8_block")
    assert (verdict.reasons, left_in_16_bits(verdict.plan)) == ([], left)
    assert ("stay in 16 bits" in text_of(verdict.warnings)) == bool(left)

    patterns = ",".join(f"'{pattern}'" for pattern in verdict.plan.recipe.exclude_layers)
    again = verdict_on(source, f"recipe.exclude_layers=[{patterns}]", recipe="fp8_block")
    assert (again.warnings, again.plan.selection.schemes) == ([], verdict.plan.selection.schemes)


def test_a_narrow_layer_may_be_given_another_scheme(tmp_path):
    source = save_family(tmp_path / "source", "qwen3_5", **WIDE_KEYS)
    verdict = verdict_on(source, "recipe.layers={*in_proj_a:ptpc_fp8,*in_proj_b:ptpc_fp8}", recipe="fp8_block")
    assert (verdict.reasons, verdict.warnings, left_in_16_bits(verdict.plan)) == ([], [], set())


def test_layers_that_the_engine_needs_quantized_are_not_left(tmp_path):
    verdict = verdict_on(save_family(tmp_path / "source", "hunyuan"), "engine=sglang", recipe="fp8_block")
    assert "does not divide by 128" in text_of(verdict.refusals)
