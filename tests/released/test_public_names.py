"""The Python names of version 0.2.0, with every attribute of a result."""

import dataclasses
import inspect
import json
import pickle

import pytest

import hyperquant
from hyperquant import HyperquantError, Problem, RequestError, Result, RunError


def throughput(tokens_per_second):
    return {
        "completed": 8,
        "failed": 0,
        "requests_per_second": 2.0,
        "output_tokens_per_second": tokens_per_second,
        "total_tokens_per_second": 900.0,
        "ttft_median_ms": 10.0,
        "ttft_p99_ms": 20.0,
        "tpot_median_ms": 3.0,
        "tpot_p99_ms": 4.0,
    }


def speed_point(concurrency, export_tokens_per_second):
    return {
        "input_len": 512,
        "output_len": 128,
        "concurrency": concurrency,
        "requests": 8,
        "seed": 1,
        "source": throughput(100.0),
        "export": throughput(export_tokens_per_second),
        "speed_up": export_tokens_per_second / 100,
    }


RECOVERY = {
    "task": "gsm8k",
    "metric": "exact_match",
    "filter": "strict-match",
    "group": "maths",
    "higher_is_better": True,
    "samples": 100,
    "source": 0.5,
    "quantized": 0.4,
    "recovery_percent": 80.0,
    "interval_percent": [70.0, 90.0],
    "lost": 12,
    "gained": 2,
    "gated": False,
    "missed": True,
    "verdict": "lost",
}
# Made-up values, under every key that the release could write.
EVERY_KEY = {
    "format": 1,
    "status": "gate_missed",
    "model_path": "/srv/example/run/model",
    "error": "It missed the gate.",
    "skip_reason": "It is emulated.",
    "warnings": ["Few samples."],
    "run_folder": "/srv/example/run",
    "recipe": "auto",
    "scheme": "ptpc_fp8",
    "model": "example/tiny",
    "revision": "5" * 40,
    "gpu": "mi355x",
    "engine": "vllm",
    "tp": 2,
    "context": 4096,
    "allow_emulated": True,
    "serve_command": "vllm serve /srv/example/run/model",
    "size": {"source_bytes": 2000, "export_bytes": 1000},
    "calibration": {"dataset": "self", "samples": 16, "tokens": 4096},
    "fidelity": {
        "text": "self",
        "tokens": 4080,
        "samples_digest": "0123abcd",
        "kl": 0.03,
        "top1": 0.9,
        "source_perplexity": 12.0,
        "export_perplexity": 12.5,
    },
    "recovery": [RECOVERY, RECOVERY | {"filter": "none"}],
    "search": {
        "goal": "KL at most 0.05",
        "max_kl": 0.05,
        "max_gb": 20.0,
        "max_bytes": 19_000_000_000,
        "tokens": 2048,
        "frontier": [{"export_bytes": 900, "kl": 0.06}],
        "trials": [{"export_bytes": 1000, "kl": 0.03}],
        "sensitivity": [{"block": 0, "layers": "q/k/v", "chosen": "ptpc_fp8", "kl": {"mxfp4": 0.01}}],
    },
    "speed": {
        "engine": "vllm",
        "generator": "guidellm",
        "answers": [{"prompt": "Two and two?", "source": "Four.", "export": "4."}],
        "points": [speed_point(1, 120.0), speed_point(8, 180.0), speed_point(32, 150.0)],
    },
    "shares_export_with": "/srv/example/other",
    "layer_errors": {"model.layers.0.mlp.up_proj": 0.02},
    "seconds": {"Quantizing": 1.5},
    "versions": {"hyperquant": "0.2.0"},
}
PLAIN_MAPPINGS = ("layer_errors", "seconds", "versions", "kl")


def assert_attributes(record, expected):
    for name, value in expected.items():
        # A record keeps unknown keys as attributes too, so only this shows that the field still exists.
        assert name in type(record).model_fields, f"{type(record).__name__} has lost {name}"
        actual = getattr(record, name)
        if isinstance(value, dict) and name not in PLAIN_MAPPINGS:
            assert_attributes(actual, value)
        elif isinstance(value, list) and isinstance(value[0], dict):
            assert isinstance(actual, tuple)
            for item, expected_item in zip(actual, value, strict=True):
                assert_attributes(item, expected_item)
        elif isinstance(value, list):
            assert actual == tuple(value)
        else:
            assert actual == value


@pytest.mark.parametrize("name", ["HyperquantError", "Problem", "RequestError", "Result", "RunError", "run"])
def test_each_public_name_is_there(name):
    assert name in hyperquant.__all__
    assert callable(getattr(hyperquant, name))


def test_run_takes_the_same_arguments():
    parameters = inspect.signature(hyperquant.run).parameters
    assert list(parameters)[:2] == ["recipe", "gpu"]
    for name in ("recipe", "gpu"):
        assert parameters[name].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
    for name, default in {"model": None, "output_dir": None, "overrides": ()}.items():
        assert parameters[name].default == default
    inspect.signature(hyperquant.run).bind("fp8", "mi355x")


def test_a_problem_has_a_place_a_message_and_a_fix():
    problem = Problem("tp", "It is odd.", "Use 2.")
    assert problem == Problem(where="tp", message="It is odd.", fix="Use 2.")
    assert dataclasses.asdict(problem).items() >= {"where": "tp", "message": "It is odd.", "fix": "Use 2."}.items()
    assert str(problem) == "tp: It is odd. Use 2."
    assert Problem("tp", "It is odd.").fix == ""
    assert len({problem, Problem("tp", "It is odd.", "Use 2.")}) == 1


@pytest.mark.parametrize(("kind", "exit_code"), [(RequestError, 2), (RunError, 3)])
def test_an_error_carries_its_problems_and_its_exit_code(kind, exit_code):
    problems = (Problem("tp", "It is odd.", "Use 2."), Problem("gpu", "None is given."))
    error = kind(*problems)
    assert isinstance(error, HyperquantError)
    assert (error.problems, error.exit_code) == (problems, exit_code)
    assert str(error) == "tp: It is odd. Use 2.\ngpu: None is given."
    assert pickle.loads(pickle.dumps(error)).problems == problems


def test_run_raises_a_request_error_with_every_mistake():
    with pytest.raises(RequestError) as raised:
        hyperquant.run("fp9", "mi999x", model="source")
    assert {problem.where for problem in raised.value.problems} >= {"recipe", "gpu"}


def test_a_result_has_every_attribute():
    assert_attributes(Result.model_validate_json(json.dumps(EVERY_KEY)), EVERY_KEY)


def test_a_result_has_every_property():
    result = Result.model_validate(EVERY_KEY)
    assert [row.label for row in result.recovery] == ["gsm8k exact_match (strict-match)", "gsm8k exact_match"]
    assert result.speed.peak.concurrency == 8
    for status, exit_code in {"done": 0, "skipped": 0, "failed": 3, "gate_missed": 4}.items():
        assert Result.model_validate(EVERY_KEY | {"status": status}).exit_code == exit_code


def test_a_result_needs_no_more_keys_than_it_did_and_keeps_a_later_versions():
    required = ("status", "run_folder", "recipe", "scheme", "model", "gpu", "engine", "tp")
    result = Result.model_validate({key: EVERY_KEY[key] for key in required} | {"from_a_later_version": 1})
    assert (result.size.export_bytes, result.fidelity.kl, result.calibration.tokens) == (None, None, 0)
    assert (result.recovery, result.warnings, result.search, result.speed) == ((), (), None, None)
    assert result.model_dump()["from_a_later_version"] == 1


def test_compare_shows_the_speed_of_a_result_with_every_key(tmp_path, cli):
    (tmp_path / "result.json").write_text(json.dumps(EVERY_KEY))
    (row,) = json.loads(cli("compare", tmp_path, "--json").out)
    assert (row["peak_output_tokens_per_second"], row["speed_up"]) == (180.0, 1.8)
