"""How many sequences fit, on how few GPUs, and what to serve, for DeepSeek V3 from its config alone."""

import json
import shlex
import shutil

import pytest
import yaml
from frontier import DEEPSEEK_V3

from hyperquant.config.compose import request_from
from hyperquant.planning import duration, rules
from hyperquant.serve.command import serve_command

pytestmark = pytest.mark.slow
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
LOAD = ["context=32768", "concurrency=200"]
SEQUENCE_BYTES = 61 * (512 + 64) * 2 * 32768


@pytest.fixture
def v3(tmp_path):
    (tmp_path / "v3").mkdir()
    (tmp_path / "v3/config.json").write_text(json.dumps(DEEPSEEK_V3 | {"quantization_config": BLOCK_FP8}))
    return f"model={tmp_path}/v3"


def test_the_release_is_served_as_it_is_on_an_mi300x_and_in_mxfp4_on_an_mi355x(plan, v3):
    answers = plan("gpu=mi300x,mi355x", v3, *LOAD)["gpus"]
    assert [answer["recommended"] for answer in answers.values()] == ["source", "mxfp4_moe_tuned"]
    source = answers["mi300x"]["options"][0]
    # 671 billion weights in a byte each, and the embedding and the head in two.
    assert (source["name"], source["export_bytes"]) == ("source", pytest.approx(673e9, rel=0.002))
    assert (source["fewest_gpus"]["gpus"], source["fewest_gpus"]["dp"]) == (8, 8)
    assert answers["mi300x"]["advice"].startswith("Serve it as it is.")
    assert "--data-parallel-size 8 --enable-expert-parallel" in answers["mi300x"]["serve_command"]
    assert {option["engine"] for option in answers["mi355x"]["options"]} == {"vllm"}

    words = shlex.split(answers["mi355x"]["advice"].partition("hyperquant ")[2])
    advised = plan(*(v3 if word == "model=ID" else word for word in words))
    assert (advised["supported"], advised["fit"]["tp"] * advised["fit"]["dp"]) == (True, 4)
    assert advised["fit"]["sequences"] >= 200


def test_tp_does_not_split_a_latent_cache_and_dp_does(plan, v3):
    by_tp, by_dp = (plan("recipe=mxfp4_moe", "gpu=mi355x", v3, "context=32768", it)["fit"] for it in ("tp=8", "dp=8"))
    for fit, groups in ((by_tp, 1), (by_dp, 8)):
        room = fit["headroom_bytes"] + fit["kv_cache_bytes"]
        assert fit["kv_cache_bytes"] == SEQUENCE_BYTES
        assert fit["sequences"] == groups * (room // SEQUENCE_BYTES)
        assert fit["cache_tokens"] == pytest.approx(groups * room / SEQUENCE_BYTES * 32768, abs=groups)
    # With dp, every GPU holds all that is no routed expert: 17 billion weights.
    assert by_dp["weights_bytes"] - by_tp["weights_bytes"] == pytest.approx(7 / 8 * 18e9, rel=0.03)


@pytest.mark.parametrize("concurrency", [1, 40, 300, 5000])
def test_no_fewer_gpus_serve_as_many(concurrency, plan):
    words = ["recipe=ptpc_fp8", "gpu=h100", "params=70b", "context=8192"]
    fewest = plan(*words, f"concurrency={concurrency}")["fit"]["fewest_gpus"]
    held = {tp: plan(*words, f"tp={tp}")["fit"]["sequences"] for tp in (1, 2, 4, 8)}
    assert fewest["gpus"] == min(tp * -(-concurrency // count) for tp, count in held.items() if count)
    assert fewest["sequences"] == fewest["servers"] * held[fewest["tp"]] >= concurrency


def test_a_server_that_holds_too_few_is_told_what_would_hold_them(plan, v3):
    answer = plan("recipe=mxfp4_moe", "gpu=mi355x", v3, "tp=8", *LOAD)
    assert (answer["supported"], answer["fit"]["tp"]) == (True, 8)
    assert f"This server holds only {answer['fit']['sequences']} of the 200 sequences" in " ".join(answer["warnings"])
    assert (answer["fit"]["fewest_gpus"]["gpus"], answer["fit"]["fewest_gpus"]["dp"]) == (4, 4)


def test_one_large_server_is_taken_where_many_that_barely_fit_would_need_more(plan, v3):
    source = plan("gpu=h200", v3, "context=32768", "concurrency=500")["options"][0]
    held = plan("gpu=h200", v3, "context=32768", "dp=8")["options"][0]["sequences"]
    assert source["fewest_gpus"]["gpus"] < 8 * -(-500 // held)


def test_an_export_of_the_sources_size_holds_as_many_sequences(plan, tmp_path):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
    groups = {"experts": {"targets": [r"re:.*\.experts\."], "weights": weights}}
    declared = {"quant_method": "compressed-tensors", "config_groups": groups}
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3 | {"quantization_config": declared}))
    source, again = plan("gpu=h200", f"model={tmp_path}", "dp=8")["options"][:2]
    assert again["name"] == "int4_moe"
    assert again["cache_tokens"] == pytest.approx(source["cache_tokens"], rel=0.002)


@pytest.mark.parametrize(
    "words",
    [["dp=2"], ["context=100000"], ["gpu=t4", "recipe.kv_cache=fp8"], ["tp=3"], ["recipe=auto", "concurrency=8"]],
)
def test_nothing_is_recommended_that_a_job_would_refuse(words, plan):
    gpu = [] if "gpu=t4" in words else ["gpu=mi300x"]
    assert not plan(*gpu, "params=7b", *words)["supported"]


def test_a_layout_is_chosen_before_the_model_is_judged(plan, monkeypatch):
    judged, check = [], rules.check
    monkeypatch.setattr(rules, "check", lambda subject: judged.append(subject.tp) or check(subject))
    answer = plan("recipe=ptpc_fp8", "gpu=h100", "params=200b", "context=8192", "concurrency=8")
    assert judged == [answer["fit"]["tp"]] == [4]


def test_the_table_asks_the_engines_rules_once_for_each_choice(plan, v3, monkeypatch):
    judged, check = [], rules.check
    monkeypatch.setattr(rules, "check", lambda subject: judged.append(subject) or check(subject))
    options = plan("gpu=mi355x", v3, *LOAD)["options"]
    assert len(judged) <= sum(option["support"] in ("native", "weight-only") for option in options)


@pytest.mark.parametrize("layout", [["tp=4"], ["dp=4"], ["tp=2", "dp=2", "concurrency=100"]])
def test_a_goal_leaves_room_for_the_layout_and_its_sequences(layout, plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3))
    words = ["gpu=mi355x", f"model={tmp_path}", "context=32768", *layout]
    search = plan("recipe=auto", *words)
    assert search["supported"]
    # With all but the experts in 16 bits, a model has the most that each GPU holds a copy of.
    widest = plan("recipe=mxfp4_moe", *words)
    fit = widest["fit"]
    spare = fit["headroom_bytes"] - (49 if "concurrency=100" in layout else 0) * SEQUENCE_BYTES
    room = widest["size"]["export_bytes"] + 4 * spare
    assert 0.97 * room < search["goal"]["max_bytes"] <= room


@pytest.mark.parametrize("layout", [["tp=2"], ["dp=2"], ["tp=8", "context=163840"]])
def test_the_layout_that_is_advised_for_a_model_that_does_not_fit_is_supported(layout, plan, v3):
    words = ["recipe=ptpc_fp8", "gpu=h100", v3, *layout]
    (reason,) = plan(*words)["reasons"]
    assert plan(*words, *reason["fix"].removeprefix("Use ").partition(",")[0].split())["supported"]


def test_a_search_is_served_in_the_layout_that_it_was_given(quantized):
    made = quantized(
        "mixtral", "dp=2", "concurrency=4", "recipe.goal.max_gb=1", "recipe.goal.quality=null", recipe="auto"
    )
    assert made.search
    assert "--data-parallel-size 2" in made.serve_command


def test_evaluating_a_run_again_keeps_its_layout(quantized, cli, tmp_path):
    made = quantized("mixtral", "dp=2", recipe="ptpc_fp8")
    run = shutil.copytree(made.run_folder, tmp_path / "run")
    again = json.loads(cli("evaluate", run, "--json").out)
    assert "--data-parallel-size 2" in again["serve_command"]
    assert "dp=2" in " ".join(request_from([f"recipe={run}/recipe.yaml", "gpu=mi355x"]).warnings)


@pytest.mark.parametrize(
    ("words", "why"), [(["params=7b", "dp=2"], "no experts"), (["dp=3"], "evenly"), (["dp=8", "engine=atom"], "ATOM")]
)
def test_a_dp_that_cannot_be_served_is_refused(words, why, plan, v3):
    answer = plan("recipe=ptpc_fp8", "gpu=mi355x", *words, *([] if "params=7b" in words else [v3]))
    assert answer["code"] == 2
    assert [why in reason["message"] for reason in answer["reasons"] if reason["where"] == "dp"] == [True]


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", "--tensor-parallel-size 2 --data-parallel-size 4 --enable-expert-parallel"),
        ("sglang", "--tp-size 8 --attn-dp-size 4 --ep-size 8"),
    ],
)
def test_the_serve_command_lays_the_model_out_as_planned(engine, flags):
    request = request_from(["recipe=ptpc_fp8", "gpu=mi355x", f"engine={engine}", "tp=2", "dp=4"])
    assert serve_command(request, "M").endswith(f" M {flags}")


def test_a_config_is_enough_for_a_plan_and_not_for_a_job(plan, cli, v3):
    assert plan("recipe=mxfp4_moe", "gpu=mi355x", "tp=8", f"{v3}/config.json")["supported"]
    done = cli("recipe=mxfp4_moe", "gpu=mi355x", "tp=8", v3)
    assert (done.code, "model.safetensors" in done.err) == (2, True)


def test_a_plan_for_several_gpus_fails_if_one_of_them_does(plan, cli):
    words = ["recipe=mxfp4", "gpu=mi300x,MI355X", "params=7b"]
    answer = plan(*words)
    assert (answer["code"], answer["supported"]) == (2, False)
    assert {gpu: it["supported"] for gpu, it in answer["gpus"].items()} == {"mi300x": False, "mi355x": True}
    assert cli("plan", *words).out.count("upported: mxfp4") == 2


def test_a_recipe_holds_the_engine_and_tp_unless_the_command_gives_them(tmp_path):
    (tmp_path / "own.yaml").write_text("extends: ptpc_fp8\nengine: SGLang\ntp: 4\n")
    for words, expected in (
        ([], ("sglang", 4)),
        (["engine=vllm", "tp=1"], ("vllm", 1)),
        (["recipe.tp=2"], ("sglang", 2)),
    ):
        request = request_from([f"recipe={tmp_path}/own.yaml", "gpu=mi300x", *words])
        assert (request.engine, request.tp) == expected


def test_a_runs_recipe_keeps_its_engine_and_tp(quantized):
    result = quantized("llama", "engine=sglang", "tp=2", recipe="ptpc_fp8")
    file = f"{result.run_folder}/recipe.yaml"
    with open(file) as opened:  # noqa: PTH123
        saved = yaml.safe_load(opened)
    assert (saved["engine"], saved["tp"]) == ("sglang", 2)
    request = request_from([f"recipe={file}", "gpu=mi355x"])
    assert (request.engine, request.tp) == ("sglang", 2)


def test_the_duration_grows_with_the_work_and_the_machine_is_measured_once(plan, monkeypatch):
    def seconds(*words):
        return plan("gpu=mi355x", "recipe.device=cpu", *words)["this_machine"]["seconds"]

    plain = seconds("recipe=ptpc_fp8", "params=7b")
    monkeypatch.setattr(duration.subprocess, "run", lambda *_, **__: pytest.fail("It was measured again."))
    assert 0 < seconds("recipe=ptpc_fp8", "params=7b", "recipe.evaluation.text=null") < plain
    assert plain < seconds("recipe=int4_gptq", "params=7b") < seconds("recipe=int4_tuned", "params=7b")
    assert 5 * plain < seconds("recipe=ptpc_fp8", "params=70b") < 15 * plain
    assert seconds("recipe=auto", "params=7b") is None
