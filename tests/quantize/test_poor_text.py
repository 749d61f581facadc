"""Calibration text that is too little or too uniform."""

import json
import random
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from helpers import config_of, tensors_in
from plans import FOUR_BIT, plan_of

import hyperquant
from hyperquant.config import catalog
from hyperquant.core.console import console
from hyperquant.core.progress import Progress
from hyperquant.jobs.folder import RunFolder
from hyperquant.jobs.job import Job
from hyperquant.jobs.poor_text import plan_for_text
from hyperquant.quantize.algorithms import declarations
from hyperquant.text.variety import least_variety, repeated_share, variety

LEARNING = ["[clip,gptq]", *(name for name in catalog.algorithms() if declarations()[name].needs_text)]
NO_EVALUATION = "recipe.evaluation.text=null"


def mixed(characters):
    return ["".join(random.Random(seed).choices(characters, k=100)) for seed in range(8)]


UNIFORM = {
    "one word": ["mill " * 60] * 8,
    "one word, and a little else": ["mill " * 200] * 7 + tiny.sentences(1, longest=30),
    "one short sentence": ["the old mill grinds bread. " * 10] * 8,
    "digits": mixed("0123456789 "),
    "punctuation": mixed("!\"#$%&'()*+,-./:;<=>?@[]^_{|}~"),
    "a few tokens": ["the old mill"],
}


@pytest.fixture(scope="module")
def calibrated_on(tmp_path_factory):
    """calibrated_on(documents) is the override that names a file of them."""

    def write(documents):
        file = tmp_path_factory.mktemp("poor") / "text.jsonl"
        file.write_text("\n".join(json.dumps({"text": document}) for document in documents))
        return f"recipe.calibration.dataset={file}"

    return write


@pytest.fixture(scope="module")
def one_word(calibrated_on):
    return calibrated_on(UNIFORM["one word"])


def weights_of(result):
    return {file.name: file.read_bytes() for file in Path(result.model_path).glob("*.safetensors")}


def recipe_of(result):
    return yaml.safe_load(Path(result.run_folder, "recipe.yaml").read_text())


def warning_about(words, result):
    (warning,) = (warning for warning in result.warnings if words in warning)
    return warning


@pytest.mark.parametrize("kind", UNIFORM)
def test_uniform_text_of_any_kind_gives_plain_rounding(kind, quantized, calibrated_on):
    algorithms = "recipe.algorithm=[balance,clip,gptq]"
    result = quantized("llama", *FOUR_BIT, NO_EVALUATION, algorithms, calibrated_on(UNIFORM[kind]))
    assert weights_of(result) == weights_of(quantized("llama", *FOUR_BIT))
    warning = warning_about("too uniform", result)
    assert "plain rounding: balance, clip, gptq." in warning
    assert "recipe.calibration.dataset" in warning


@pytest.mark.parametrize("algorithm", LEARNING)
def test_every_algorithm_that_learns_is_left_out_and_no_file_claims_it(algorithm, quantized, one_word):
    result = quantized("llama", *FOUR_BIT, NO_EVALUATION, f"recipe.algorithm={algorithm}", one_word)
    plain = quantized("llama", *FOUR_BIT)
    assert weights_of(result) == weights_of(plain)
    assert config_of(result.model_path) == config_of(plain.model_path)
    assert recipe_of(result)["algorithm"] == []
    assert result.calibration.tokens == 0


def test_rotation_and_static_scales_stay_and_the_runs_recipe_gives_the_same_bytes(quantized, one_word):
    result = quantized("llama", "recipe.algorithm=[rotation,smoothquant,gptq]", one_word)
    assert recipe_of(result)["algorithm"] == ["rotation"]
    assert "static scales" in warning_about("smoothquant, gptq", result)
    again = hyperquant.run(f"{result.run_folder}/recipe.yaml", "mi355x", output_dir="again")
    assert weights_of(again) == weights_of(result)
    assert "Left out" not in warning_about("static scales", again)


def test_a_search_warns_once_and_goes_without_the_algorithms(quantized, one_word):
    result = quantized("llama", "recipe.goal.max_kl=0.05", one_word, recipe="auto")
    assert "sensitivity" in warning_about("plain rounding: balance", result)
    assert recipe_of(result)["algorithm"] == []
    assert not config_of(result.model_path)["quantization_config"]["algo_config"]


def test_ggufs_importance_matrix_gets_a_warning(model):
    plan = plan_of(model("llama"), "recipe=gguf_q4_k_m", "engine=llamacpp", "output_dir=run")
    job = Job(plan.request, RunFolder.for_request(plan.request), Progress(console()))
    tokenizer = tiny.make_tokenizer()
    assert plan_for_text(job, plan, [tokenizer.encode("mill " * 200)], tokenizer) is plan
    assert "importance matrix" in warning_about("too uniform", job.progress)


@pytest.mark.parametrize(
    ("documents", "words"),
    [
        (tiny.sentences(1, shortest=40, longest=40), "has only"),
        (tiny.sentences(1, shortest=60) * 8, "88% of the calibration text repeats"),
    ],
)
def test_short_or_repeated_text_with_some_variety_is_used_with_a_warning(documents, words, quantized, calibrated_on):
    result = quantized("llama", *FOUR_BIT, NO_EVALUATION, "recipe.algorithm=gptq", calibrated_on(documents))
    assert "less gain from gptq" in warning_about(words, result)
    assert weights_of(result) != weights_of(quantized("llama", *FOUR_BIT))


def test_sound_text_gets_no_warning(quantized):
    result = quantized("llama", *FOUR_BIT, "recipe.algorithm=gptq")
    assert not [warning for warning in result.warnings if "calibration" in warning]
    assert recipe_of(result)["algorithm"] == ["gptq"]


@pytest.mark.parametrize("algorithm", LEARNING)
@pytest.mark.engines
def test_only_the_experts_that_saw_few_tokens_are_rounded_to_nearest(algorithm, quantized, model):
    source = model("mixtral", num_local_experts=8, num_experts_per_tok=1, num_hidden_layers=1)
    result = quantized(source, *FOUR_BIT, NO_EVALUATION, f"recipe.algorithm={algorithm}")
    learnt = tensors_in(result.model_path)
    plain = tensors_in(quantized(source, *FOUR_BIT, NO_EVALUATION).model_path)
    untouched = []
    for number in range(8):
        names = [name for name in plain if f".experts.{number}." in name]
        if all(torch.equal(learnt[name], plain[name]) for name in names):
            untouched.append(number)
    assert 0 < len(untouched) < 8
    warning = warning_about("saw fewer than 32", result)
    assert warning.startswith(f"{len(untouched)} experts")
    assert f"experts.{untouched[0]}" in warning


def test_an_experts_repeated_tokens_count_once(quantized, calibrated_on):
    warnings = []
    for copies in (1, 8):
        text = calibrated_on([" ".join(tiny.WORDS[:14])] * copies)
        result = quantized("mixtral", *FOUR_BIT, NO_EVALUATION, "recipe.algorithm=gptq", text)
        warnings.append(warning_about("saw fewer than 32", result))
    assert warnings[0] == warnings[1]


@pytest.mark.parametrize(
    "text",
    [
        "Старая мельница стоит возле реки и мелет зерно для всего города.",
        "古老的磨坊坐落在安静的河边。它为全城的人磨面。",
        "for (int row = 0; row < 128; ++row) { total[row] += weight[row] * 0.5f; } // sum up",
    ],
)
def test_other_scripts_and_code_are_varied_enough_even_in_single_bytes(text):
    tokenizer = tiny.make_tokenizer()
    needed = least_variety(tokenizer)
    assert variety([tokenizer.encode(text)], tokenizer, needed) == needed == 10


def test_the_share_of_repeats():
    passage = list(range(20))
    assert repeated_share([passage]) == 0
    assert repeated_share([passage] * 4) == 0.75
    assert repeated_share([[1, 2], [1, 2]]) == 0
