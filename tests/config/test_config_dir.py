"""--config-dir: a team's own GPU profiles and recipes, which stay data."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from matrix import wider

import hyperquant
from hyperquant import RequestError
from hyperquant.config import gpu_profiles, overrides
from hyperquant.config.compose import request_from
from hyperquant.jobs.sweep.grid import as_words, expand

FULL = "platform: cuda\narch: sm90\nfeatures: [bf16, fp8]\nmemory_gb: 40\n"


def write(name, content):
    path = Path("team", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode())


def gpu_from(content, name="ours"):
    write(f"gpu/{name}.yaml", content)
    return gpu_profiles.load(name, Path("team"))


@pytest.fixture
def team():
    write("gpu/half.yaml", "defaults: [mi300x]\ntitle: Half of an MI300X, it's said\nmemory_gb: 96")
    write("recipe/ours.yaml", "extends: ptpc_int8\ndescription: The team's")


@pytest.mark.parametrize("words", ["plan -cd team", "--config-dir team plan", "-cd=team plan"])
def test_the_flag_works_before_and_after_the_verb(words, team, cli):
    plan = json.loads(cli(*words.split(), "recipe=ours", "gpu=HALF", "params=1b", "--json").out)
    assert (plan["recipe"]["description"], plan["fit"]["memory_bytes"] // 2**30) == ("The team's", 96)


def test_list_shows_the_teams_files_and_what_is_wrong_with_them(team, cli):
    write("gpu/broken.yaml", "memory_gb: 1")
    out = cli("list", "-cd", "team").out
    for expected in ("half (yours)", "ours (yours)", "96 GB", "lacks"):
        assert expected in out
    assert "(yours)" not in cli("list").out


def test_a_profile_as_people_save_it():
    write(
        "gpu/Ours.YML", "\ufeffName: h100\r\nPlatform: CUDA\r\narch: SM90\r\nfeatures: [BF16, fp8]\r\nmemory_gb: 40\r\n"
    )
    saved = gpu_profiles.load("ours", Path("team"))
    Path("team/gpu/Ours.YML").unlink()
    assert saved == gpu_from(FULL)
    assert (saved.name, saved.title) == ("ours", "ours")


@pytest.mark.parametrize("name", ["4090", *wider("rtx-4090", "a100.40", "null", "é")])
def test_any_file_name_is_a_gpus_name(name):
    write(f"gpu/{name}.yaml", FULL)
    gpu = request_from(["recipe=fp8", f"gpu={name}", "--config-dir=team"]).gpu
    assert gpu.name == name
    again = request_from(["recipe=fp8", *overrides.for_gpu(name, gpu_profiles.unless_shipped(gpu))]).gpu
    assert again.model_copy(update={"sources": (), "unconfirmed": ()}) == gpu


def test_a_defaults_list_merges_as_hydra_merges_it():
    from hydra import compose, initialize_config_dir

    write("gpu/base.yaml", FULL)
    write("gpu/large.yaml", "memory_gb: 80\nbandwidth_gb_s: 1")
    for defaults in ("[base, large, _self_]", "[_self_, large, base]", "[base, _self_, large]"):
        ours = gpu_from(f"defaults: {defaults}\nmemory_gb: 20\nbandwidth_gb_s: 2")
        with initialize_config_dir(str(Path("team").absolute()), version_base="1.3"):
            hydras = compose("gpu/ours").gpu
        assert (ours.memory_gb, ours.bandwidth_gb_s) == (hydras.memory_gb, hydras.bandwidth_gb_s)


def test_the_teams_file_wins_and_can_start_from_its_namesake():
    write("gpu/mi300x.yaml", "defaults: [mi300x]\nmemory_gb: 48")
    write("recipes/fp8.yaml", "extends: fp8\nmin_kv_scale: 0.5")
    Path("mine.yaml").write_text("extends: fp8")
    request = request_from(["recipe=mine.yaml", "gpu=mi300x", "--config-dir=team"])
    assert (request.gpu.arch, request.gpu.memory_gb) == ("gfx942", 48)
    assert (request.recipe.kv_cache, request.recipe.min_kv_scale) == ("fp8", 0.5)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (FULL + "title: ${oc.env:HOME}", "A GPU profile may not use"),
        (FULL + "title: !!python/object/apply:os.getcwd []", "tags"),
        (FULL + "_target_: os.getcwd", "_target_: Unknown key"),
        ("# @package _global_\n" + FULL + "trust_remote_code: true", "trust_remote_code: Unknown key"),
        (FULL + "defaults: [{override /hydra/launcher: slurm}]", "not another GPU profile"),
        (FULL + "defaults: [/config]", "not another GPU profile"),
        (FULL + "defaults: [ours]", "not another GPU profile"),
        (FULL + "defaults: h100", "should be a list"),
        (FULL + "bandwith_gb_s: 1", "bandwidth_gb_s"),
        ("defaults: [h100]\nfeatures: [fp88]", "Did you mean fp8"),
        ("defaults: [h100]\nmemory_gb: -1", "cannot be -1"),
        ("defaults: [h100]\nmemory_gb: .nan", "cannot be nan"),
        ("defaults: [h100]\nreserved_share: 5", "not a share"),
        ("defaults: [h100]\nplatform: tpu", "rocm"),
        ("defaults: [h100]\narch: gfx942", "of the platform rocm, and not of cuda"),
        ("", "holds no keys"),
    ],
)
def test_what_a_profile_may_not_hold(content, reason):
    with pytest.raises(RequestError, match=reason):
        gpu_from(content)


@pytest.mark.slow
def test_nothing_else_in_the_folder_reaches_hydra(team, cli):
    write("config.yaml", "trust_remote_code: true")
    write("hydra/launcher/basic.yaml", "_target_: os.getcwd")
    write("hydra/launcher/theirs.yaml", "_target_: os.getcwd")
    write("recipe/leaky.yaml", "scheme: fp8\ndescription: ${oc.env:HOME}")
    config = yaml.safe_load(cli("recipe=ours", "gpu=half", "-cd", "team", "--cfg", "all").out)
    assert config["trust_remote_code"] is False
    assert config["hydra"]["launcher"]["_target_"].endswith("BasicLauncher")
    for words in (["hydra/launcher=theirs"], ["recipe=leaky"], ["hydra.searchpath=[file://team]"]):
        done = cli(*words, "-cd", "team", "--cfg", "all", "--resolve")
        assert (done.code, done.out) == (2, "")


@pytest.mark.parametrize(
    ("base", "typed"),
    [("mi355x", "gfx950:sramecc+:xnack-"), ("b200", "sm_100"), ("h100", "SM_90a"), ("h100", "9.0")],
)
def test_an_architecture_as_tools_print_it(base, typed):
    gpu = gpu_from(f"defaults: [{base}]\narch: '{typed}'")
    assert gpu.arch == gpu_profiles.load(base, None).arch
    assert gpu_profiles.warnings_about(gpu) == []


@pytest.mark.slow
def test_overrides_of_a_profile_are_read_as_its_file_is(plan):
    gpu = request_from(["recipe=fp8", "gpu=h100", "gpu.features=[FP8,bf16]", "gpu.arch=sm_100"]).gpu
    assert (gpu.features, gpu.arch) == (("fp8", "bf16"), "sm100")
    with pytest.raises(RequestError) as refused:
        request_from(["recipe=fp8", "gpu=h100", "gpu.memory_gb=-4", "gpu.reserved_share=5", "gpu.platform=ROCm"])
    keys = [problem.where.rpartition(".")[2] for problem in refused.value.problems]
    assert keys == ["arch", "memory_gb", "reserved_share"]
    warnings = plan("recipe=fp8", "gpu=mi300x", "gpu.arch=gfx999", "params=1b")["warnings"]
    assert "No shipped profile has the architecture 'gfx999'" in warnings[0]


def test_a_wrong_folder_or_a_misplaced_file_is_explained(cli):
    assert "no folder 'team'" in cli("list", "-cd", "team").err
    write("half.yaml", FULL)
    assert "Move its file into" in cli("recipe=fp8", "gpu=half", "-cd", "team").err
    write("gpu/half.yaml", FULL)
    assert f"--config-dir {Path('team').absolute()}." in cli("recipe=fp8", "gpu=half", "-cd", "team/gpu").err


@pytest.mark.slow
def test_a_sweeps_jobs_get_the_folder_and_the_deletions(team, cli):
    shutil.move("team", "a,b")
    jobs = expand({"recipe": "fp8,ours", "gpu": "half", "--config-dir": "a,b", "~recipe.kv_cache": ""})
    assert [job.name for job in jobs] == ["fp8-half", "ours-half"]
    config = yaml.safe_load(cli(*as_words(jobs[0].values), "--cfg", "job").out)
    assert (config["gpu"]["memory_gb"], config["recipe"].get("kv_cache")) == (96, None)


@pytest.mark.slow
def test_a_run_outlives_the_folder(team, model, text, cli):
    result = hyperquant.run("ours", "half", model=model(), output_dir="run", overrides=text, config_dir="team")
    assert (result.status, result.gpu, result.gpu_profile["memory_gb"]) == ("done", "half", 96)
    assert hyperquant.verify("run", gpu="half", config_dir="team").ok
    shutil.move("team", "moved")

    again = json.loads(cli("evaluate", "run", "--json", "~recipe.evaluation.samples").out)
    assert (again["status"], again["gpu"], again["gpu_profile"]) == ("done", "half", result.gpu_profile)
    assert again["fidelity"]["tokens"] > result.fidelity.tokens
    bench = ["bench", "run", "bench.input_len=16", "engine_path=missing/vllm", "--json"]
    for gpu in ([], ["gpu=half", "-cd", "moved"]):
        assert "missing/vllm" in json.loads(cli(*bench, *gpu).out)["error"]

    command = next(line for line in Path("run/recipe.yaml").read_text().splitlines() if "# hyperquant" in line)
    gpu = request_from(["recipe=fp8", *[word for word in shlex.split(command) if word.startswith("gpu")]]).gpu
    assert (gpu.name, gpu.title, gpu.arch, gpu.memory_gb) == ("half", "Half of an MI300X, it's said", "gfx942", 96)
