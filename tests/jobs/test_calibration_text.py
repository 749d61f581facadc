"""What is added to the calibration text: samples of the built-in text, and openings for the attention sinks."""

import pytest

import hyperquant
from hyperquant.jobs import stages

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


def test_tuned_experts_also_learn_from_openings_with_many_first_tokens(samples_for, monkeypatch):
    monkeypatch.setattr("hyperquant.text.openers.opening_tokens", lambda _: [])
    samples = samples_for("qwen3_moe", "mxfp4_moe_tuned")
    openings = [sample for sample in samples if len(sample) != 32]
    assert {len(sample) for sample in openings} == {4}
    assert 10 < len({sample[0] for sample in openings}) == len(openings) <= 4 * (len(samples) - len(openings))


@pytest.mark.parametrize(
    ("family", "algorithm"), [("llama", "two_sided"), ("qwen3_moe", "gptq"), ("qwen3_moe", "[smoothquant,two_sided]")]
)
def test_other_jobs_have_samples_of_one_length(family, algorithm, samples_for):
    assert set(map(len, samples_for(family, "int4_gptq", f"recipe.algorithm={algorithm}"))) == {32}
