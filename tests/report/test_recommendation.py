"""One run is recommended for each model and GPU, and never one that should not be served."""

import csv
import html
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperquant.core.measurements import Fidelity, Recovery, Sinks
from hyperquant.core.result import Result, Size
from hyperquant.report.comparison import compare, groups_of

FAULTS = {
    "failed": {"status": "failed"},
    "was skipped": {"status": "skipped", "skip_reason": "It does not fit 1 x t4."},
    "missed its gate": {"status": "gate_missed"},
    "is emulated": {"allow_emulated": True, "emulated": True},
    "may be emulated": {"allow_emulated": True},
    "overflows FP16": {"overflows_fp16": True},
    "has lost the sink of most prompts": {
        "fidelity": Fidelity(
            text="general",
            kl=0.01,
            top1=0.9,
            source_perplexity=9,
            export_perplexity=9,
            sinks=Sinks(tried=1, formed=1, lost=1, lost_in_most_prompts=True),
        )
    },
    "changed after it was verified": {"changed_since_verified": ("config.json",)},
    "was not measured": {"fidelity": Fidelity()},
}


def made(megabytes, kl, digest="d", **fields):
    blank = {"status": "done", "run_folder": "", "recipe": "r", "scheme": "s", "model": "m", "gpu": "t4", "engine": ""}
    measured = {"top1": 0.9, "source_perplexity": 9, "export_perplexity": 9, "samples_digest": digest}
    blank["fidelity"] = Fidelity(text="general", tokens=99, kl=kl, **measured)
    size = Size(source_bytes=300_000_000, export_bytes=megabytes * 1_000_000)
    return Result(**(blank | fields), tp=1, size=size)


def task(verdict):
    scores = {
        "source": 0.5,
        "quantized": 0.5,
        "recovery_percent": 100,
        "interval_percent": None,
        "lost": 0,
        "gained": 0,
    }
    return (Recovery(task="t", metric="m", filter="none", higher_is_better=True, samples=9, verdict=verdict, **scores),)


def group_of(**results):
    [group] = groups_of(compare({Path(name): result for name, result in results.items()}))
    return group


@pytest.mark.parametrize(
    ("runs", "chosen", "words"),
    [
        ({"a": made(160, 0.02), "b": made(120, 0.08), "c": made(100, 0.2)}, "b", "c is smaller, but loses too much"),
        ({"a": made(163, 0.02), "b": made(162, 0.04)}, "a", "the most faithful of its size"),
        ({"a": made(160, 0.15), "b": made(120, 0.2)}, "a", "this is the most faithful"),
        ({"a": made(160, 0.02), "b": made(120, 0.3, recovery=task("kept"))}, "b", "within its accuracy gate"),
        ({"a": made(160, 0.02), "b": made(120, 0.2, recovery=task("unsure"))}, "a", "b is smaller"),
        ({"a": made(160, None, recovery=task("kept")), "b": made(9, None, recovery=task("unsure"))}, "a", "not shown"),
        ({"a": made(160, None, recovery=task("unsure"))}, "a", "too few"),
        *[
            ({"a": made(160, 0.02, **{key: "x"}), "b": made(120, 0.02, **{key: "y"})}, None, "different revisions")
            for key in ("revision", "base_model", "base_revision")
        ],
        ({"a": made(160, 0.02), "b": made(120, 0.08, allow_emulated=True, emulated=False)}, "b", "a is more faithful"),
        ({"a": made(160, 0.3), "b": made(120, 0.9)}, None, "2 have poor fidelity"),
        ({"a": made(160, 0.02), "b": made(120, 0.02, digest="other")}, None, "not comparable"),
    ],
)
def test_the_smallest_that_is_good_enough_is_chosen_and_the_reason_given(runs, chosen, words):
    group = group_of(**runs)
    assert (group.chosen and group.chosen.name) == chosen
    assert words in group.why


@pytest.mark.parametrize("fault", FAULTS)
def test_a_run_with_a_fault_is_passed_over_however_good_its_figures(fault):
    faulty = made(10, 0.001, **FAULTS[fault])
    assert group_of(a=faulty, b=made(200, 0.09)).chosen.name == "b"
    assert group_of(a=faulty).advice == f"For t4, nothing is recommended. No run qualifies: 1 {fault}."


RUNS = st.builds(
    lambda size, kl, gpu, model, fault: made(size, kl, gpu=gpu, model=model, **fault),
    st.integers(100, 110),
    st.floats(0, 0.25),
    st.sampled_from(["t4", "h100"]),
    st.sampled_from(["m", "n"]),
    st.sampled_from([{}, {}, {"status": "gate_missed"}]),
)


@given(st.lists(RUNS, min_size=1, max_size=8))
def test_each_model_and_gpu_gets_one_unbeaten_run_in_whatever_order(runs):
    results = {Path(str(number)): result for number, result in enumerate(runs)}
    chosen = [row for row in compare(results) if row.is_recommended]
    sound = [result for result in runs if result.status == "done"]
    assert sorted((row.result.model, row.result.gpu) for row in chosen) == sorted({(r.model, r.gpu) for r in sound})
    for ours in (row.result for row in chosen):
        for rival in (result for result in sound if (result.model, result.gpu) == (ours.model, ours.gpu)):
            assert rival.size.export_bytes > ours.size.export_bytes or rival.fidelity.kl >= ours.fidelity.kl
    backwards = compare(dict(reversed(results.items())))
    assert {row.name for row in backwards if row.is_recommended} == {row.name for row in chosen}


def test_every_format_of_compare_gives_the_same_advice(cli):
    runs = {"wide": made(160, 0.02), "narrow": made(120, 0.08), "other": made(9, 0.01, gpu="h100", emulated=True)}
    for name, result in runs.items():
        Path("sweep", name).mkdir(parents=True)
        Path("sweep", name, "result.json").write_text(result.model_dump_json())
    rows = {row["run"]: row for row in json.loads(cli("compare", "sweep", "--json").out)}
    assert [name for name, row in rows.items() if row["recommended"]] == ["narrow"]
    for row in csv.DictReader(io.StringIO(cli("compare", "sweep", "--csv").out)):
        assert (row["recommended"] == "True", row["why"] or None) == (row["run"] == "narrow", rows[row["run"]]["why"])
    for name in ("table", "markdown", "html"):
        shown = html.unescape(cli("compare", "sweep", "--format", name).out)
        assert (shown.count(" ★"), "narrow ★" in shown) == (1, True)
        assert rows["narrow"]["why"] in shown
        assert rows["other"]["why"] == "No run qualifies: 1 is emulated." in shown
