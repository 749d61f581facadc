"""What is added to the calibration text: samples of the built-in text, and short ones for the attention sinks."""

from collections import Counter
from itertools import chain

import pytest

import hyperquant
from hyperquant.jobs import stages
from hyperquant.quantize.shares import SampleShare
from hyperquant.runtime.workers import Workers
from hyperquant.text.tokens import in_batches

IN_32_TOKENS = ("recipe.calibration.seq_len=32", "recipe.evaluation.text=null")


class Seen(Exception):
    pass


@pytest.fixture
def samples_for(model, text, monkeypatch):
    """Returns the samples with which a job would start to quantize."""

    def stop(_leader, _exporter, samples, *_):
        seen.append(samples)
        raise Seen

    def run(family, recipe, *words):
        overrides = [*text, *IN_32_TOKENS, *words]
        with pytest.raises((Seen, hyperquant.HyperquantError)):
            hyperquant.run(recipe, "mi355x", model=model(family), output_dir=f"run{len(seen)}", overrides=overrides)
        return seen[-1]

    seen = []
    monkeypatch.setattr(stages, "_quantize", stop)
    return run


def test_general_samples_follow_the_data_sets_and_are_never_added_to_themselves(samples_for):
    own = samples_for("llama", "fp8")
    general = samples_for("llama", "fp8", "recipe.calibration.dataset=general", "recipe.calibration.samples=3")
    more = "recipe.calibration.general_samples=3"
    assert samples_for("llama", "fp8", more) == own + general
    assert len(samples_for("llama", "fp8", more, "recipe.calibration.dataset=general")) == len(own)


def test_tuned_experts_also_learn_from_short_samples_with_many_first_tokens(samples_for, monkeypatch):
    monkeypatch.setattr("hyperquant.text.openers.opening_tokens", lambda _: [])
    samples = samples_for("qwen3_moe", "mxfp4_moe_tuned", "recipe.calibration.general_samples=0")
    short = [sample for sample in samples if len(sample) == 4]
    windows = [sample for sample in samples if len(sample) == 32]
    assert 10 < len({sample[0] for sample in short}) == len(short) <= 4 * len(windows)

    lone = [token for [token] in samples[len(windows) + len(short) :]]
    assert lone[: len(short)] == [sample[0] for sample in short]
    assert len(short) < len(set(lone)) == len(lone) <= 8 * len(windows)
    # Spaces and pieces of words start no word, but are among the commonest tokens.
    assert {token for token, _ in Counter(chain(*windows)).most_common(len(short))} <= set(lone)


def test_a_model_whose_prompts_start_with_bos_has_no_other_lone_tokens(samples_for):
    samples = samples_for("qwen3_moe", "mxfp4_moe_tuned")
    lone = [sample for sample in samples if len(sample) == 1]
    assert lone == [sample[:1] for sample in samples if len(sample) == 4]
    assert 1 <= len(lone) <= 2


@pytest.mark.parametrize(
    ("family", "algorithm"), [("llama", "two_sided"), ("qwen3_moe", "gptq"), ("qwen3_moe", "[smoothquant,two_sided]")]
)
def test_other_jobs_have_samples_of_one_length(family, algorithm, samples_for):
    assert set(map(len, samples_for(family, "int4_gptq", f"recipe.algorithm={algorithm}"))) == {32}


def test_general_samples_are_no_longer_than_the_texts_own(samples_for):
    own = samples_for("llama", "fp8", "recipe.calibration.seq_len=512")
    longest = max(map(len, own))
    both = samples_for("llama", "fp8", "recipe.calibration.seq_len=512", "recipe.calibration.general_samples=2")
    assert [len(sample) for sample in both[len(own) :]] == [longest] * 2 != [512] * 2


def test_the_result_says_what_was_added(quantized):
    calibrated = quantized("qwen3_moe", *IN_32_TOKENS, recipe="mxfp4_moe_tuned").calibration
    assert calibrated.general_samples == 64 < calibrated.samples
    assert calibrated.sink_samples > 0


@pytest.mark.parametrize("count", [2, 4, 8])
def test_short_samples_do_not_keep_workers_from_sharing_the_long_ones_evenly(count):
    batches = in_batches([[1] * 256] * 80 + [[1] * 4] * 256, 16)
    shares = [SampleShare(batches, Workers(rank, count), may_cut=True).batches for rank in range(count)]
    assert {sum(len(batch) for batch in share if len(batch[0]) == 256) for share in shares} == {80 // count}
