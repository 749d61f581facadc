"""What making the export needs of this machine."""

import shutil
from pathlib import Path

import pytest
from frontier import AS_RELEASED, write_model
from plans import FOUR_BIT, plan_of

from hyperquant.planning import memory, needs, options
from hyperquant.planning.machine import Machine
from hyperquant.planning.memory import streaming_peaks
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


@pytest.mark.parametrize(
    ("experts", "width", "more"), [(2, 7168, 4 * (7168**2 + 2048**2)), (40, 7168, 0), (1, 50176, 0)]
)
def test_hessians_count_for_a_group_of_experts_of_at_most_8_gb(experts, width, more, tmp_path):
    def for_hessians(count):
        sizes = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": count, "hidden_size": width}
        words = [write_model(tmp_path / str(count), **sizes), "gpu.memory_gb=null", *FOUR_BIT]
        feedback = needs_of(*words, "recipe.algorithm=gptq")
        return feedback.memory_bytes - needs_of(*words, "recipe.algorithm=awq").memory_bytes

    assert for_hessians(experts + 1) - for_hessians(experts) == more


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
@pytest.mark.parametrize("storage", [{}, AS_RELEASED], ids=["bf16", "released"])
def test_the_default_job_on_deepseek_v3s_blocks_needs_under_100_gb(storage, device, tmp_path):
    # Memory does not depend on the number of blocks.
    source = write_model(tmp_path / "model", num_hidden_layers=4, **storage)
    needed = estimate_needs(plan_of(source, "recipe=fp8", f"recipe.device={device}"))
    block_and_export = 34.5e9
    assert block_and_export < needed.memory_bytes < 100e9
    assert device == "cpu" or block_and_export < needed.gpu_memory_bytes < 80e9


@pytest.fixture
def on(monkeypatch):
    """on(64, 24, 24) plans for a machine with that many GB of memory, and on each GPU."""

    def use(memory, *gpus):
        machine = Machine(memory * 10**9, bool(gpus), tuple(gb * 10**9 for gb in gpus))
        for module in (needs, options):
            monkeypatch.setattr(module, "this_machine", lambda _: machine)

    return use


@pytest.mark.parametrize(
    ("machine", "words", "too_large"),
    [
        ((64,), [], []),
        ((4,), [], []),
        ((2,), [], ["model"]),
        ((64, 24), [], []),
        ((64, 4, 24), [], ["recipe.device"]),
        ((64,), ["recipe.evaluation.tasks=[gsm8k]"], ["recipe.evaluation.tasks"]),
        ((512, 80), ["recipe.evaluation.tasks=[gsm8k]"], ["recipe.evaluation.tasks"]),
        ((64, 80, 80), ["recipe.evaluation.tasks=[gsm8k]"], []),
        ((64,), ["recipe.evaluation.tasks=[gsm8k]", "recipe.evaluation.backend=server"], []),
    ],
)
def test_what_will_not_fit_this_machine_is_a_warning(machine, words, too_large, on, plan):
    on(*machine)
    needed = plan("recipe=ptpc_fp8", "gpu=mi355x", "params=70b", "recipe.evaluation.text=null", *words)["this_machine"]
    assert [warning["where"] for warning in needed["warnings"]] == too_large
    assert (needed["gpu_memory_bytes"] is not None) == (len(machine) > 1)


def test_the_text_gives_gpu_memory_and_says_where_to_score_tasks(on, cli):
    on(512, 80)
    words = ["plan", "gpu=mi355x", "params=70b"]
    with_recipe = cli(*words, "recipe=ptpc_fp8", "recipe.evaluation.tasks=[gsm8k]")
    assert "GB on one GPU, and 141.5 GB on all GPUs together" in with_recipe.out
    for done in (with_recipe, cli(*words)):
        assert (done.code, "recipe.evaluation.backend=server" in done.out) == (0, True)
    on(512, 80, 80)
    assert "Scoring tasks would hold the whole model, in about 141.5 GB." in cli(*words).out


@pytest.mark.parametrize(("gpus", "here"), [((), 4), ((80, 80), 2), ((80,) * 8, 4)])
def test_each_worker_on_this_machine_needs_memory(gpus, here, on, model):
    on(500, *gpus)
    alone = needs_of(model(), "recipe=fp8")
    assert needs_of(model(), "recipe=fp8", "workers=4").memory_bytes == here * alone.memory_bytes


def test_tasks_need_the_whole_model_in_memory(plan):
    words = ["recipe=ptpc_fp8", "gpu=mi355x", "params=70b", "recipe.evaluation.text=null"]
    assert plan(*words)["this_machine"]["memory_bytes"] < 20e9
    assert plan(*words, "recipe.evaluation.tasks=[gsm8k]")["this_machine"]["memory_bytes"] > 135e9


def test_gguf_needs_disk_for_the_converted_source_too(model):
    plan = plan_of(model(), "recipe=gguf_q8_0")
    other_files = 50_000_000
    assert estimate_needs(plan).disk_bytes == plan.export_bytes + plan.source.tensor_bytes + other_files


def test_tracing_the_loss_counts_where_it_holds_more_than_fidelity(tmp_path, monkeypatch):
    """Samples of 16 tokens have small logits, but 1,024 tokens of them are traced at once."""

    def peak(samples):
        words = [
            "recipe.evaluation.text=general",
            f"recipe.evaluation.samples={samples}",
            "recipe.evaluation.seq_len=16",
        ]
        return streaming_peaks(plan_of(source, "recipe=ptpc_fp8", *words), on_gpu=False).memory_bytes

    monkeypatch.setattr(memory, "is_cheap_to_trace", lambda _plan: True)
    source = write_model(tmp_path / "source", num_hidden_layers=1, vocab_size=200_000)
    assert peak(2048) - peak(8) > 4 * 200_000 * (1024 - 128)
