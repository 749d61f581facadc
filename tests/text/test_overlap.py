"""The warning that a model was measured on its calibration text."""

import pytest
import tiny

from hyperquant.config.schema import Recipe
from hyperquant.text.overlap import was_calibrated_on
from hyperquant.text.tokens import tokenize


def chats(system, questions):
    return [[{"role": "system", "content": system}, {"role": "user", "content": question}] for question in questions]


@pytest.mark.parametrize("lengths", [(256, 256), (128, 256), (256, 128)])
@pytest.mark.parametrize(
    ("prompt_words", "first_held_out", "expected"), [(0, 4, False), (10, 4, False), (200, 4, False), (10, 3, True)]
)
def test_a_shared_row_counts_and_a_shared_system_prompt_does_not(
    prompt_words, first_held_out, expected, lengths, corpus
):
    tokenizer, questions = tiny.make_tokenizer(), tiny.sentences(8, shortest=150, longest=200)
    system = "Be kind. " * prompt_words
    seen = corpus("a.jsonl", chats(system, questions[:4]), seq_len=lengths[0])
    held_out = corpus("b.jsonl", chats(system, questions[first_held_out:]), seq_len=lengths[1])
    recipe = Recipe(
        calibration={"dataset": seen.source.name, "seq_len": lengths[0]},
        evaluation={"text": held_out.source.name, "seq_len": lengths[1]},
    )
    assert was_calibrated_on(recipe, tokenize(seen, tokenizer), tokenize(held_out, tokenizer)) == expected


@pytest.mark.parametrize(
    ("name", "samples", "expected"),
    [("/a.csv", [[1, 2]] * 2, True), ("general", [[1, 2]], False), ("self", [[1, 2]], False)],
)
def test_one_file_for_both_counts_but_a_built_in_source_has_two_parts(name, samples, expected):
    recipe = Recipe(calibration={"dataset": name}, evaluation={"text": name})
    assert was_calibrated_on(recipe, samples, samples) == expected
