"""Algorithms that do not fit the model, the scheme or each other."""

import pytest

from hyperquant import RequestError


@pytest.mark.parametrize(
    ("model_type", "words", "reason"),
    [
        ("olmo", ["recipe.algorithm=awq"], "awq has no config for the model type olmo"),
        ("gemma2", ["recipe.algorithm=rotation"], "rotation has no config"),
        ("llama", ["recipe.algorithm=clip"], r"Write \[clip, gptq"),
        ("llama", ["recipe.algorithm=[gptq,awq]"], "would undo another"),
        ("llama", ["recipe.algorithm=awq", "recipe.scheme=nvfp4"], "two stages"),
        ("llama", ["recipe.algorithm=two_sided", "recipe.scheme=int4_fp8"], "two stages"),
        ("llama", ["recipe.algorithm=gptaq", "recipe.scheme=mxfp6_e2m3"], "cannot round to mxfp6"),
    ],
)
def test_an_algorithm_that_cannot_work_is_refused(model_type, words, reason, quantized):
    with pytest.raises(RequestError, match=reason):
        quantized(model_type, *words)
