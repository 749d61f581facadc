"""The headline tells sound files from a good model, alike in the terminal, the page and the card."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from helpers import edit_tensors
from plans import plan_of

from hyperquant.config.compose import request_from
from hyperquant.config.schema import Evaluation
from hyperquant.core.measurements import Fidelity, Recovery
from hyperquant.core.result import Result
from hyperquant.evaluate import gate
from hyperquant.planning.advice import format_to_try, recipe_to_try
from hyperquant.report.wording import headline, tone


def result_with(kl=None, **fields):
    blank = {"status": "done", "run_folder": "", "recipe": "", "scheme": "", "model": "", "gpu": "", "engine": ""}
    return Result(**(blank | fields), tp=1, fidelity=Fidelity(kl=kl))


@pytest.mark.parametrize(
    ("kl", "words", "colour"),
    [
        (0.02, "fidelity is maximum", "good"),
        (0.021, "fidelity is high", "good"),
        (0.1, "fidelity is medium", "good"),
        (0.25, "Fidelity is low", "warn"),
        (1.22, "Fidelity is poor (KL 1.22); try recipe=", "bad"),
        (None, "fidelity was not measured", "warn"),
    ],
)
def test_it_grades_by_the_documented_tiers(kl, words, colour):
    result = result_with(kl)
    assert (words in headline(result), tone(result)) == (True, colour)
    is_a_failure = words.startswith("Fidelity")
    assert headline(result).startswith(words if is_a_failure else "Verified")
    assert ("Verified" in headline(result)) != is_a_failure


@pytest.mark.parametrize(
    ("words", "better"),
    [
        ("recipe=mxfp4 gpu=mi355x", "mxfp4_tuned"),
        ("recipe=mxfp4_gptq gpu=mi355x", "mxfp4_tuned"),
        ("recipe=mxfp4_tuned gpu=mi355x", "int4_tuned"),
        ("recipe=mxfp4_moe gpu=mi355x", "mxfp4_moe_tuned"),
        ("recipe=int4_awq gpu=mi300x", "int4_tuned"),
        ("recipe=int4_tuned gpu=mi300x", "ptpc_fp8"),
        ("recipe=int4_tuned gpu=mi210", "ptpc_int8"),
        ("recipe=fp8 gpu=h100", "ptpc_fp8"),
        ("recipe=ptpc_fp8 gpu=h100", "auto"),
        ("recipe=nf4 gpu=t4", "int4_tuned"),
        ("recipe=gguf_q4_k_m gpu=t4 recipe.scheme=Q2_K", "gguf_q4_k_m"),
        ("recipe=gguf_q4_k_m gpu=t4", "gguf_q8_0"),
    ],
)
@pytest.mark.slow
def test_the_recipe_to_try_is_another_that_runs_on_that_gpu(words, better):
    assert recipe_to_try(request_from(words.split())) == better


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        ("recipe=fp8 gpu=a100 recipe.export.format=compressed-tensors", "recipe.export.format=compressed-tensors"),
        ("recipe=ptpc_fp8 gpu=a100 recipe.export.format=compressed-tensors", "format=compressed-tensors"),
        ("recipe=fp8 gpu=h100", "recipe=ptpc_fp8"),
        ("recipe=gguf_q4_k_m gpu=t4", "recipe=gguf_q8_0"),
    ],
)
@pytest.mark.slow
def test_the_plan_accepts_what_the_headline_says_to_try(words, ending, model):
    request = request_from(words.split())
    better = recipe_to_try(request)
    line = headline(result_with(1.0, recipe_to_try=better, format_to_try=format_to_try(request, better)))
    advice = line.partition("try ")[2].partition(";")[0]
    assert advice.endswith(ending)
    plan_of(model(), *advice.split(), f"gpu={request.gpu.name}")


def row(task, source, quantized, recovery, interval=None):
    fields = {"metric": "acc", "filter": "none", "higher_is_better": True, "samples": 50, "lost": 0, "gained": 0}
    measured = Recovery(
        task=task, source=source, quantized=quantized, recovery_percent=recovery, interval_percent=interval, **fields
    )
    return gate.judged(measured, 0.03)


KEPT = row("kept", 0.5, 0.5, 100, (98, 102))
UNSURE = row("few", 0.5, 0.5, 100, (80, 120))
ZERO = row("hard", 0, 0, None)
SIGNED = row("signed", -1, -2, None)
NAN = row("nan", 0.5, float("nan"), float("nan"))


@pytest.mark.parametrize(
    ("rows", "passes", "passes_strictly", "reason"),
    [
        ((KEPT,), True, True, ""),
        ((UNSURE, KEPT), True, False, "too few samples to tell"),
        ((ZERO,), False, False, "the source scores 0"),
        ((ZERO, SIGNED), False, False, "can be negative"),
        ((ZERO, KEPT), True, False, "the source scores 0"),
        ((NAN, KEPT), False, False, "nan"),
    ],
)
def test_a_gate_passes_only_what_it_has_judged(rows, passes, passes_strictly, reason):
    result = result_with(0.01, recovery=rows)
    assert (not gate.misses(rows, result, Evaluation())) == passes
    strictly = gate.misses(rows, result, Evaluation(strict=True))
    assert (not strictly, reason in " ".join(strictly)) == (passes_strictly, True)
    if passes:
        assert (tone(result) == "good") == passes_strictly


@pytest.mark.slow
def test_a_task_that_the_source_cannot_do_is_exit_4_and_strict_is_a_key(model, text, task_dir, cli):
    shutil.copytree(task_dir, "tasks")
    impossible = Path("tasks/write.yaml").read_text().replace("task: write", "task: never")
    Path("tasks/never.yaml").write_text(impossible.replace("doc_to_target: e", "doc_to_target: impossible"))
    words = ["recipe=ptpc_fp8", "gpu=mi355x", f"model={model()}", *text, "task_dir=tasks", "recipe.evaluation.limit=6"]
    done = cli(*words, "recipe.evaluation.tasks=[never]", "output_dir=zero")
    assert (done.code, "the source scores 0" in done.out, "could not be judged" in done.out) == (4, True, True)
    assert cli(*words, "recipe.evaluation.tasks=[read]", "output_dir=few").code == 0
    done = cli("evaluate", "few", "task_dir=tasks", "recipe.evaluation.strict=true")
    assert (done.code, "too few samples to tell" in done.out) == (4, True)


@pytest.mark.slow
def test_a_poor_model_is_called_so_everywhere_and_exits_with_0(model, text, cli):
    done = cli("recipe=mxfp4", "gpu=mi355x", f"model={model(initializer_range=0.3)}", *text, "output_dir=run")
    assert done.code == 0
    for shown in (done.out, Path("run/report.html").read_text(), Path("run/model/README.md").read_text()):
        assert "Fidelity is poor" in shown
        assert "recipe=mxfp4_tuned" in shown
        assert "Verified" not in shown


@pytest.mark.slow
def test_a_vision_tower_is_said_to_be_unmeasured(model, text, cli):
    shutil.copytree(model(), "source")
    patch = "vision_tower.patch.bias"
    edit_tensors("source", lambda tensors: tensors.update({patch: tensors["model.norm.weight"].clone()}))
    done = cli("recipe=ptpc_fp8", "gpu=mi355x", "model=source", *text, "output_dir=run")
    for shown in (done.out, Path("run/report.html").read_text(), Path("run/model/README.md").read_text()):
        assert "the evidence covers text only" in shown


@pytest.mark.slow
@pytest.mark.parametrize("factors", [{"down_proj": 1e6}, {"up_proj": 1e5, "down_proj": 1e-3}, {}])
@pytest.mark.parametrize("seen_in", [["recipe=ptpc_int8"], ["recipe=int4_gptq", "recipe.algorithm=gptq"]])
def test_activations_past_fp16_are_a_warning_on_a_gpu_without_bf16(factors, seen_in, model, text, cli):
    def enlarge(tensors):
        for leaf, factor in factors.items():
            tensors[f"model.layers.0.mlp.{leaf}.weight"] *= factor

    edit_tensors(shutil.copytree(model(), "source"), enlarge)
    words = ["model=source", *text]
    if "recipe=int4_gptq" in seen_in:
        words = ["model=source", *text[:2], "recipe.evaluation.text=null"]
    assert ("served in FP16" in cli(*seen_in, *words, "gpu=t4", "output_dir=t4").err) == bool(factors)
    assert ("overflow the FP16" in Path("t4/model/README.md").read_text()) == bool(factors)
    if len(factors) == 1:
        assert "FP16" not in cli(*seen_in, *words, "gpu=mi210", "output_dir=mi210").err
        assert json.loads(Path("mi210/result.json").read_text())["largest_activation"] > 65504


@pytest.mark.slow
def test_on_request_the_first_sample_is_in_the_log_and_the_report_and_not_in_the_card(model, cli):
    Path("rows.csv").write_text("id,text\n1,<b>the river</b> grinds the old stone\n2,a quiet town by the water\n")
    words = ["recipe=fp8", "gpu=mi355x", f"model={model()}", "recipe.evaluation.text=null", "output_dir=run"]
    assert cli(*words, "recipe.calibration.dataset=rows.csv", "quote_text=true").code == 0
    assert "<s><b>the river</b> grinds" in Path("run/hyperquant.log").read_text()
    assert "&lt;s&gt;&lt;b&gt;the river" in Path("run/report.html").read_text()
    assert "river" not in Path("run/model/README.md").read_text()
    assert "text" in json.loads(Path("run/result.json").read_text())["texts"][0]["column"]


@pytest.mark.slow
def test_a_missed_gate_opens_the_headline(quantized):
    assert headline(quantized("llama", "recipe.evaluation.max_kl=0.000001")).startswith("It missed its")


@pytest.mark.slow
def test_the_advice_keeps_the_layers_and_the_goal_that_were_asked_for(quantized, model):
    source = model("qwen3_moe", initializer_range=0.3)
    advice = headline(quantized(source, recipe="mxfp4_moe")).partition("try ")[2].partition(";")[0]
    advised = plan_of(source, *shlex.split(advice))
    assert {layer.role for layer in advised.selection.schemes} == {"experts"}
    assert advised.recipe.algorithm

    size = plan_of(source, "recipe=mxfp4").export_bytes
    searched = headline(quantized(source, f"recipe.goal.max_gb={1.05 * size / 1e9}", recipe="auto"))
    assert ("recipe.goal.max_gb" in searched, "try recipe=" in searched) == (True, False)
