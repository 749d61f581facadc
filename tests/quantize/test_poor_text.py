"""Calibration text that is too little or too uniform."""

import json
import random
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from helpers import tensors_in
from plans import FOUR_BIT, plan_of

import hyperquant
from hyperquant.config import catalog
from hyperquant.config.catalog import declarations
from hyperquant.core.console import console
from hyperquant.core.progress import Progress
from hyperquant.jobs.calibration_text import require_useful_text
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
def test_uniform_text_of_any_kind_is_refused(kind, model):
    tokenizer = tiny.make_tokenizer()
    samples = [tokenizer.encode(document) for document in UNIFORM[kind]]
    for words in (["recipe=int4_gptq"], ["recipe=gguf_q4_k_m", "engine=llamacpp"]):
        with pytest.raises(hyperquant.RequestError, match=r"(?s)recipe\.calibration\.dataset.*too uniform"):
            require_useful_text(plan_of(model(), *words), samples, tokenizer, Progress(console()))


@pytest.mark.slow
@pytest.mark.parametrize("job", ["recipe=fp8", "recipe=int4_gptq", "recipe=auto recipe.goal.max_kl=0.05"])
def test_a_job_that_reads_it_ends_with_2_and_makes_no_model(job, model, one_word, cli):
    done = cli(*job.split(), "gpu=mi355x", f"model={model()}", one_word, "output_dir=run")
    assert (done.code, "too uniform" in done.err, Path("run/model").exists()) == (2, True, False)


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
@pytest.mark.long
def test_only_the_experts_that_saw_few_tokens_are_rounded_to_nearest(algorithm, quantized, model):
    source = model("mixtral", num_local_experts=8, num_experts_per_tok=1, num_hidden_layers=1)
    result = quantized(source, *FOUR_BIT, NO_EVALUATION, f"recipe.algorithm={algorithm}")
    learnt = tensors_in(result.model_path)
    plain = tensors_in(quantized(source, *FOUR_BIT, NO_EVALUATION).model_path)
    # Balancing moves the factors of the shared norm into every expert's first layers.
    layers = "w2." if algorithm in ("balance", "gradient_balance") else ""
    untouched = []
    for number in range(8):
        names = [name for name in plain if f".experts.{number}.{layers}" in name]
        if all(torch.equal(learnt[name], plain[name]) for name in names):
            untouched.append(number)
    assert 0 < len(untouched) < 8
    warning = warning_about("saw fewer than 32", result)
    assert warning.startswith(f"{len(untouched)} expert")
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
