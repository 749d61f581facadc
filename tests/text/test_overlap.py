"""A model is never measured on text that it was calibrated on."""

import pytest
import tiny

from hyperquant import RequestError
from hyperquant.text.tokens import held_out, tokenize

QUESTIONS = tiny.sentences(8, shortest=150, longest=200)


def chats(system, questions):
    return [[{"role": "system", "content": system}, {"role": "user", "content": question}] for question in questions]


def measured_on(evaluation, calibration):
    tokenizer = tiny.make_tokenizer()
    return held_out(evaluation, tokenizer, tokenize(calibration, tokenizer), calibration.source)


@pytest.mark.parametrize("lengths", [(256, 256), (128, 256), (256, 128)])
@pytest.mark.parametrize(("prompt_words", "first"), [(0, 4), (10, 4), (10, 2)])
def test_a_shared_row_is_left_out_and_a_shared_system_prompt_is_not(prompt_words, first, lengths, corpus):
    system = "Be kind. " * prompt_words
    calibration = corpus("a.jsonl", chats(system, QUESTIONS[:4]), seq_len=lengths[0])
    evaluation = corpus("b.jsonl", chats(system, QUESTIONS[first:]), seq_len=lengths[1])
    assert measured_on(evaluation, calibration).places == [f"row {row - first}" for row in (5, 6, 7, 8)]


def test_one_file_gives_other_rows_for_each(corpus):
    calibration = corpus("a.jsonl", [{"text": text} for text in QUESTIONS], samples=5)
    assert measured_on(corpus("a.jsonl", samples=2), calibration).places == ["row 6", "row 7"]
    with pytest.raises(RequestError, match=r"All of a\.jsonl is calibrated on"):
        measured_on(corpus("a.jsonl", samples=2), corpus("a.jsonl", samples=8))


def test_running_text_is_measured_past_what_was_calibrated_on(corpus):
    calibration = corpus("a.txt", "\n".join(QUESTIONS), samples=3, seq_len=128)
    found = measured_on(corpus("a.txt", samples=2, seq_len=128), calibration)
    assert found.samples == tokenize(corpus("a.txt", samples=5, seq_len=128), tiny.make_tokenizer()).samples[3:]


@pytest.mark.parametrize("rows", [1, 4])
def test_rows_that_only_open_with_the_same_words_are_all_kept(rows, corpus):
    openings = ["What is ", "How can ", "Please ", "Can "] * 2
    questions = [opening + question for opening, question in zip(openings, QUESTIONS, strict=True)]
    calibration = corpus("a.jsonl", chats("Be kind. " * 10, questions[:rows]))
    assert len(measured_on(corpus("b.jsonl", chats("Be kind. " * 10, questions[4:])), calibration)) == 4
