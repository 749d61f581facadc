"""What making the export needs of this machine."""

import shutil
from pathlib import Path


def test_too_little_disk_stops_a_job_before_it_starts(cli, model, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    words = ["recipe=ptpc_fp8", "gpu=mi300x", f"model={model()}"]
    done = cli(*words)
    assert (done.code, list(Path().iterdir())) == (2, [])
    assert "of disk" in done.err
    assert "This machine cannot make it" in cli("plan", *words).out


def test_self_text_for_a_model_beyond_memory_names_a_data_set(plan):
    words = ["recipe=fp8", "gpu=mi355x", "tp=16", "params=3t", "recipe.device=cpu"]
    sampled = plan(*words)["this_machine"]
    assert "recipe.calibration.dataset=wikitext" in sampled["problems"][-1]["fix"]
    read = plan(*words, "recipe.calibration.dataset=wikitext", "recipe.evaluation.text=null")["this_machine"]
    assert read["memory_bytes"] < sampled["memory_bytes"] / 20
