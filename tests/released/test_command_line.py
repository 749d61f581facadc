"""Every verb, flag, command-line key, recipe key and name that version 0.2.0 took."""

import json
import re
from pathlib import Path

import pytest
import yaml

FLAGS = {
    "plan": "--json",
    "verify": "--json --source --revision --engine --gpu --tp",
    "inspect": "--json",
    "evaluate": "",
    "bench": "",
    "compare": "--format --csv --json --markdown",
    "setup": "",
    "doctor": "--json",
    "prelude": "--model --quantize --quantize-scheme --gpu-type",
    "list": "",
}
COMMAND_LINE_KEYS = """
    quantize=ptpc_fp8 engine=vllm tp=2 context=256 output_dir=new overwrite=true on_unsupported=skip
    allow_emulated=true trust_remote_code=true task_dir=tasks engine_path=bin/vllm engine_args=[--enforce-eager]
    llamacpp_dir=llama.cpp source_url=null export_url=null gpu.memory_gb=64
    bench.enabled=true bench.concurrency=[1,4] bench.input_len=[64] bench.output_len=16 bench.requests=4 bench.seed=3
    bench.generator=guidellm bench.generator_path=bin/guidellm bench.tokenizer=source
"""
# None of these values is the key's default.
RECIPE_KEYS = {
    "description": "Ours",
    "scheme": "int8",
    "kv_cache": "fp8",
    "min_kv_scale": 0.5,
    "attention": "fp8",
    "algorithm": ["smoothquant"],
    "exclude_layers": ["lm_head"],
    "layers": {"model.layers.0": "fp8"},
    "template.kv_layers": ["*k_proj", "*v_proj"],
    "template.q_layers": ["*q_proj"],
    "calibration.dataset": "example/text",
    "calibration.samples": 3,
    "calibration.seq_len": 40,
    "calibration.batch_size": 2,
    "calibration.seed": 5,
    "calibration.subset": "english",
    "calibration.split": "train",
    "calibration.column": "body",
    "device": "cpu",
    "evaluation.text": "example/other",
    "evaluation.samples": 5,
    "evaluation.seq_len": 50,
    "evaluation.seed": 6,
    "evaluation.subset": "french",
    "evaluation.split": "test",
    "evaluation.column": "content",
    "evaluation.tasks": ["gsm8k"],
    "evaluation.limit": 7,
    "evaluation.num_fewshot": 2,
    "evaluation.chat_template": True,
    "evaluation.batch_size": 4,
    "evaluation.backend": "vllm",
    "evaluation.perplexity": "wikitext",
    "evaluation.max_gap": 0.1,
    "evaluation.max_kl": 0.2,
}
RECIPES = """
    auto fp8 gguf_q4_k_m gguf_q8_0 granite_fp8 int4_awq int4_gptq mistral_nemo_fp8 mistral_nemo_fp8_awq mxfp4
    mxfp4_fp8 mxfp4_gptq nf4 ptpc_fp8 ptpc_int8
"""
ALGORITHMS = "rotation smoothquant autosmoothquant awq balance clip gptq gptaq qronos"
GPUS = "a100 b200 cpu h100 h200 l40s mi210 mi250x mi300x mi308x mi325x mi350x mi355x r9700 rx7900xtx t4 w7900"
SCHEMES = """
    fp8 ptpc_fp8 int8 ptpc_int8 mxfp6_e2m3 mxfp6_e3m2 uint4_wo_32 uint4_wo_64 uint4_wo_128 uint4_wo_per_channel
    int4_wo_32 int4_wo_64 int4_wo_128 int4_wo_per_channel int4_wa_64 int4_fp8 mxfp4_weight_only mxfp4_fp8
    mxfp4_mxfp6_e2m3 mxfp4 nvfp4 amdfp4 amdfp4_g32 nf4 Q8_0 Q6_K Q5_K_M Q4_K_M Q3_K_M Q2_K
"""


@pytest.fixture
def plan(cli):
    """plan(*words) is the plan's JSON. It has a recipe only if every word was understood."""

    def run(*words):
        return json.loads(cli("plan", "--json", "gpu=mi355x", *words).out)

    return run


def value_at(recipe, key):
    value = recipe
    for part in key.split("."):
        value = value[part]
    return value


@pytest.mark.parametrize("verb", FLAGS)
def test_each_verb_has_its_flags(verb, cli, capfd):
    with pytest.raises(SystemExit) as stopped:
        cli(verb, "--help")
    usage = capfd.readouterr().out
    assert stopped.value.code == 0
    assert f"hyperquant {verb}" in usage
    assert set(re.findall(r"--[\w-]+", usage)) >= {"--help", *FLAGS[verb].split()}


@pytest.mark.parametrize("words", [[], ["help"], ["-h"], ["--help"]])
def test_help_names_every_verb(words, cli):
    done = cli(*words)
    assert done.code == 0
    for verb in FLAGS:
        assert f"hyperquant {verb}" in done.out


def test_version(cli):
    assert re.fullmatch(r"hyperquant \d+\.\d+\S*\n", cli("--version").out)


def test_list_has_every_recipe_and_gpu(cli):
    assert set(cli("list").out.split()) >= {*RECIPES.split(), *GPUS.split()}


@pytest.mark.parametrize("flag", ["-m", "--multirun"])
def test_both_flags_start_a_sweep(flag, home, cli):
    done = cli(flag, "recipe=mxfp4", "gpu=mi300x,mi325x", "model=source", "output_dir=new")
    assert done.code == 0, done.err
    assert {file.parent.name for file in home.glob("new/*/result.json")} == {"mxfp4-mi300x", "mxfp4-mi325x"}


def test_an_unsupported_job_exits_with_2_or_is_skipped(home, cli):
    words = ["recipe=mxfp4", "gpu=mi300x", "model=source", "output_dir=new"]
    assert cli(*words).code == 2
    assert cli(*words, "on_unsupported=skip").code == 0
    result = json.loads((home / "new/result.json").read_text())
    assert (result["status"], result["model_path"]) == ("skipped", str(home / "source"))


def test_a_missed_gate_exits_with_4(home, cli):
    assert cli("evaluate", "run", "recipe.evaluation.tasks=[]", "recipe.evaluation.max_kl=1e-9").code == 4
    assert json.loads((home / "run/result.json").read_text())["status"] == "gate_missed"


def test_bench_reads_a_stored_run_and_asks_for_its_engine(home, cli):
    done = cli("bench", "run", "bench.concurrency=[1]", "bench.input_len=[16]", "engine_path=missing/vllm")
    assert done.code == 2
    assert "missing/vllm" in done.err


def test_doctor_explains_a_log(cli):
    Path("job.log").write_text("OSError: [Errno 28] No space left on device\n")
    done = cli("doctor", "job.log", "--json")
    assert done.code == 0
    assert json.loads(done.out).keys() >= {"stage", "cause", "fix"}


def test_prelude_goes_on_with_the_source_while_it_is_switched_off(cli, monkeypatch):
    monkeypatch.delenv("HYPERLOOM_QUANTIZE_ENABLED", raising=False)
    done = cli("prelude", "--model", "source", "--quantize-scheme", "fp8", "--gpu-type", "mi355x")
    assert done.code == 0
    assert done.out.startswith("QUANTIZATION_SKIPPED: ")
    assert done.out.splitlines()[-1] == "source"


def test_every_command_line_key_is_taken(home, plan):
    verdict = plan("model=source", *COMMAND_LINE_KEYS.split())
    assert verdict["supported"], verdict["reasons"]
    assert verdict.keys() >= {"reasons", "warnings", "engine", "recipe", "layers", "size", "fit", "this_machine"}
    assert (verdict["recipe"]["scheme"], verdict["fit"]["context"]) == ("ptpc_fp8", 256)


@pytest.mark.parametrize("word", ["no_such_key=1", "bench.no_such_key=1", "recipe.no_such_key=1"])
def test_an_unknown_key_is_refused(word, plan):
    verdict = plan("recipe=fp8", "params=7b", word)
    assert not verdict["supported"]
    assert "recipe" not in verdict


def test_every_recipe_key_is_taken_on_the_command_line(home, plan):
    words = []
    for key, value in RECIPE_KEYS.items():
        # Hydra takes no quotes around a mapping's keys.
        text = "{model.layers.0:fp8}" if key == "layers" else json.dumps(value)
        words.append(f"recipe.{key}={text}")
    recipe = plan("recipe.model=source", "recipe.revision=null", *words)["recipe"]
    assert {key: value_at(recipe, key) for key in RECIPE_KEYS} == RECIPE_KEYS


def test_every_recipe_key_is_taken_in_a_file(home, plan):
    written = {"extends": "fp8", "model": "source", "revision": None}
    for key, value in RECIPE_KEYS.items():
        section, _, name = key.rpartition(".")
        if section:
            written.setdefault(section, {})[name] = value
        else:
            written[name] = value
    Path("recipes").mkdir()
    Path("recipes/everything.yaml").write_text(yaml.safe_dump(written))
    recipe = plan("recipe=everything")["recipe"]
    assert {key: value_at(recipe, key) for key in RECIPE_KEYS} == RECIPE_KEYS
    assert recipe["model"] == str(home / "source")


@pytest.mark.parametrize(
    ("word", "key", "expected"),
    [
        ("max_kl=0.07", "max_kl", 0.07),
        ("quality=low", "max_kl", 0.25),
        ("quality=medium", "max_kl", 0.1),
        ("quality=high", "max_kl", 0.05),
        ("quality=maximum", "max_kl", 0.02),
        ("max_gb=6", "max_kl", None),
        ("schemes=[ptpc_fp8]", "schemes", ["ptpc_fp8"]),
    ],
)
@pytest.mark.slow
def test_every_key_of_a_goal_is_taken(word, key, expected, plan):
    assert plan("recipe=auto", "params=7b", f"recipe.goal.{word}")["goal"][key] == expected


@pytest.mark.parametrize(
    ("scheme", "export_format", "engine"),
    [
        ("fp8", "safetensors", "vllm"),
        ("nf4", "safetensors", "transformers"),
        ("Q8_0", "gguf", "llamacpp"),
        ("int8", "onnx", "onnxruntime"),
    ],
)
def test_each_format_has_its_usual_engine(scheme, export_format, engine, home, plan):
    verdict = plan("model=source", f"recipe.scheme={scheme}", f"recipe.export.format={export_format}")
    assert (verdict["recipe"]["export"]["format"], verdict["engine"]["name"]) == (export_format, engine)


@pytest.mark.slow
def test_every_scheme_is_known(home, plan):
    for scheme in SCHEMES.split():
        export_format = "gguf" if scheme.startswith("Q") else "safetensors"
        verdict = plan("model=source", f"recipe.scheme={scheme}", f"recipe.export.format={export_format}")
        assert verdict["recipe"]["scheme"] == scheme


@pytest.mark.slow
def test_every_algorithm_is_known(home, plan):
    for algorithm in ALGORITHMS.split():
        verdict = plan("model=source", "recipe.scheme=int4_wo_32", f"recipe.algorithm=[{algorithm}]")
        assert verdict["recipe"]["algorithm"] == [algorithm]
