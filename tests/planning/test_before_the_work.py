"""What can be known before a model is made is refused, or said, in the plan."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from helpers import text_of
from plans import plan_of

import hyperquant


def reasons(source, *words, recipe="fp8"):
    return text_of(hyperquant.plan(recipe, "mi355x", model=source, overrides=words).reasons)


@pytest.mark.parametrize("gate", [{"max_gap": 0.01}, {"strict": True}])
def test_a_gate_on_tasks_needs_a_task(gate, model):
    [(key, value)] = gate.items()
    assert f"recipe.evaluation.{key}" in reasons(model(), f"recipe.evaluation.{key}={value}")
    assert f"recipe.evaluation.{key}" in reasons(model(), recipe={"scheme": "fp8", "evaluation": gate})
    assert reasons(model(), f"recipe.evaluation.{key}={value}", "recipe.evaluation.tasks=[gsm8k]") == ""


def test_a_gate_in_words_needs_a_task_too(model, plan):
    assert plan("quantize=fp8, accept up to 3% relative eval gap", "gpu=mi355x", f"model={model()}")["code"] == 2


@pytest.mark.parametrize("purpose", ["calibration", "evaluation"])
def test_samples_past_the_models_context_are_refused(purpose, model):
    assert "512 tokens at most" in reasons(model(), f"recipe.{purpose}.seq_len=513")
    assert reasons(model(), f"recipe.{purpose}.seq_len=512") == ""


def test_the_verdict_has_the_machines_warnings(model):
    verdict = hyperquant.plan("int4_gptq", "mi355x", model=model(), overrides=["workers=1024"])
    assert any("workers" in warning for warning in verdict.warnings)


def test_a_number_in_quotes_is_that_number(model):
    Path("mine.yaml").write_text('scheme: fp8\ncalibration: {seq_len: "128", samples: \'4\'}\nevaluation: {seed: "1"}')
    recipe = plan_of(model(), "recipe=mine.yaml").recipe
    assert (recipe.calibration.seq_len, recipe.calibration.samples, recipe.evaluation.seed) == (128, 4, 1)


def test_an_export_that_is_larger_than_its_source_is_said_to_be(model):
    onnx = ["recipe.export.format=onnx", "recipe.kv_cache=null"]
    for words, is_said in ((onnx, True), ([], False)):
        warnings = hyperquant.plan("fp8", "mi355x", model=model(), overrides=words).warnings
        assert any("larger than the source" in warning for warning in warnings) == is_said


def in_row_31(**changes):
    return lambda lines: [*lines[:30], json.dumps(json.loads(lines[30]) | changes), *lines[31:]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (in_row_31(label=2), "row 31: Its answer is none of its 2 choices"),
        (in_row_31(start=None), "row 31: Its start is null"),
        (in_row_31(choices=["mill", None]), "row 31: One of its choices is null"),
        (lambda lines: ["", *in_row_31(label=None)(lines)], "row 32: Its label is null"),
        (lambda lines: [*lines[:30], lines[30][:-5], *lines[31:]], "rows.jsonl:31"),
        (lambda _lines: [], "has no rows"),
    ],
)
def test_a_bad_row_in_an_own_task_is_named_before_the_model_is_made(change, said, task_dir, model, cli):
    tasks = shutil.copytree(task_dir, Path("tasks"))
    (tasks / "rows.jsonl").write_text("\n".join(change((tasks / "rows.jsonl").read_text().splitlines())))
    task = yaml.safe_load((tasks / "pick.yaml").read_text().replace(str(task_dir), str(tasks.resolve())))
    (tasks / "pick.yaml").write_text(yaml.safe_dump(task))
    done = cli("recipe=fp8", "gpu=mi355x", f"model={model()}", "task_dir=tasks", "recipe.evaluation.tasks=[pick]")
    assert (done.code, "rows.jsonl" in done.err, said in done.err) == (2, True, True), done.err
    assert "Quantizing" not in done.err


def test_a_perplexity_needs_its_window_and_a_text_that_is_not_calibrated_on(model):
    Path("a.txt").write_text("the old mill")
    words = ["recipe.evaluation.perplexity=a.txt", "recipe.calibration.dataset=a.txt"]
    assert "512 tokens at most" in reasons(model(), words[0])
    assert "is the calibration text" in reasons(model(max_position_embeddings=2048), *words)
    assert reasons(model(max_position_embeddings=2048), *words, recipe="ptpc_fp8") == ""
