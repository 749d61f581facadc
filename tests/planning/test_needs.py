"""What making the export needs of this machine."""

import shutil
from pathlib import Path

from plans import FOUR_BIT, plan_of

from hyperquant.planning.needs import estimate_needs


def test_too_little_disk_stops_a_job_before_it_starts(cli, model, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    words = ["recipe=ptpc_fp8", "gpu=mi300x", f"model={model()}"]
    done = cli(*words)
    assert (done.code, list(Path().iterdir())) == (2, [])
    assert "of disk" in done.err
    assert "This machine cannot make it" in cli("plan", *words).out


def test_self_text_for_a_model_beyond_memory_names_the_built_in_text(plan):
    words = ["recipe=fp8", "gpu=mi355x", "tp=16", "params=3t", "recipe.device=cpu"]
    sampled = plan(*words, "recipe.calibration.dataset=self", "recipe.evaluation.text=self")["this_machine"]
    assert "recipe.calibration.dataset=general recipe.evaluation.text=general" in sampled["problems"][-1]["fix"]
    read = plan(*words)["this_machine"]
    assert read["memory_bytes"] < sampled["memory_bytes"] / 20


def needs_of(source, *words):
    return estimate_needs(plan_of(source, "recipe.calibration.dataset=wikitext", "recipe.evaluation.text=null", *words))


def test_error_feedback_needs_room_for_six_of_the_largest_hessian(model):
    smoothing = needs_of(model(), *FOUR_BIT, "recipe.algorithm=awq")
    feedback = needs_of(model(), *FOUR_BIT, "recipe.algorithm=gptq")
    assert feedback.memory_bytes - smoothing.memory_bytes == 6 * 4 * 256**2


def test_tasks_need_the_whole_model_in_memory(plan):
    words = ["recipe=ptpc_fp8", "gpu=mi355x", "params=70b", "recipe.evaluation.text=null"]
    assert plan(*words)["this_machine"]["memory_bytes"] < 20e9
    assert plan(*words, "recipe.evaluation.tasks=[gsm8k]")["this_machine"]["memory_bytes"] > 135e9


def test_gguf_needs_disk_for_the_converted_source_too(model):
    plan = plan_of(model(), "recipe=gguf_q8_0")
    other_files = 50_000_000
    assert estimate_needs(plan).disk_bytes == plan.export_bytes + plan.source.tensor_bytes + other_files
