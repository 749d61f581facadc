"""The tokens that come of a text."""

import json

import pytest
import tiny
from helpers import tensors_in
from hypothesis import given
from hypothesis import strategies as st

from hyperquant.text import tokens

CHAT = [{"role": "user", "content": "the mill"}, {"role": "assistant", "content": "grinds"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps({"messages": CHAT})),
        ("a.json", json.dumps({"messages": CHAT})),
        ("a.json", json.dumps([CHAT])),
        (
            "a.jsonl",
            '{"conversations": [{"from": "human", "value": "the mill"}, {"from": "gpt", "value": "grinds"}]}',
        ),
        ("a.csv", 'id,messages\n1,"' + json.dumps(CHAT).replace('"', '""') + '"'),
    ],
)
def test_chats_go_through_the_template_with_one_bos(corpus, name, content):
    tokenizer = tiny.make_tokenizer()
    [sample] = tokens.tokenize(corpus(name, content), tokenizer).samples
    assert tokenizer.decode(sample) == "<s>user: the mill\nassistant: grinds\n"


def test_a_chat_template_does_not_see_todays_date():
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d') }}"
    assert tokenizer.decode(tokens.chat_tokens(CHAT, tokenizer)) == "2026-01-01"


def test_running_text_is_cut_into_samples_whatever_its_line_ends(corpus):
    tokenizer, lines = tiny.make_tokenizer(), tiny.sentences(30)
    clean = tokens.tokenize(corpus("a.txt", "\n".join(lines), samples=5, seq_len=32), tokenizer)
    assert [(len(sample), sample.count(0)) for sample in clean.samples] == [(32, 1)] * 5
    assert (
        tokens.tokenize(corpus("b.txt", "\ufeff" + "\r\n\r\n".join(lines), samples=5, seq_len=32), tokenizer) == clean
    )


@given(st.lists(st.lists(st.integers(0, 9), min_size=2, max_size=5), min_size=1), st.integers(1, 4))
def test_batches_hold_every_sample_and_no_padding(samples, size):
    batches = tokens.in_batches(samples, size)
    assert sorted(sample for batch in batches for sample in batch) == sorted(samples)
    assert all(len(batch) <= size and len(set(map(len, batch))) == 1 for batch in batches)


def test_the_tokens_really_fed_are_recorded_and_the_batch_size_changes_nothing(quantized):
    tokenizer = tiny.make_tokenizer()
    one, many = (
        quantized("llama", f"recipe.calibration.batch_size={n}", "recipe.calibration.seq_len=30") for n in (1, 3)
    )
    assert many.calibration.samples == 8
    assert many.calibration.tokens == sum(min(30, len(tokenizer.encode(text))) for text in tiny.sentences(8))
    scales = tensors_in(one.model_path)
    for name, scale in tensors_in(many.model_path).items():
        assert "input_scale" not in name or float(scale) == pytest.approx(float(scales[name]), rel=0.02)


def test_too_few_samples_is_a_warning(quantized):
    assert "only 8 of the 50" in quantized("llama", "recipe.calibration.samples=50").warnings[0]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("unit", ["the old mill grinds. ", "水车 ", "stone", " ", "1234567"])
def test_a_long_row_gives_the_tokens_of_its_whole_text(unit, side, corpus):
    tokenizer = tiny.make_tokenizer()
    tokenizer.truncation_side = side
    text = "By " + unit * (12_000 // len(unit)) + "water."
    chat = [{"role": "user", "content": text}]
    plain, written = tokens.tokenize(corpus("a.jsonl", [{"text": text}, chat], seq_len=64), tokenizer).samples
    assert plain == tokenizer.encode(text, truncation=True, max_length=64)
    assert written == tokens.chat_tokens(chat, tokenizer)[:64]


@pytest.mark.parametrize("role", [None, "user", "system"])
def test_only_the_start_of_a_long_row_is_tokenized(role, corpus, monkeypatch):
    tokenizer, lengths = tiny.make_tokenizer(), []
    encode = tokenizer.encode

    def measured(text, **options):
        lengths.append(len(text))
        return encode(text, **options)

    monkeypatch.setattr(tokenizer, "encode", measured)
    text = "the old mill grinds. " * 50_000
    row = {"messages": [{"role": role, "content": text}, *CHAT]} if role else {"text": text}
    long = corpus("a.jsonl", [row, {"messages": CHAT}])
    assert len(tokens.tokenize(long, tokenizer).samples[0]) == 256
    warnings = tokens.template_warnings(long, tokenizer)
    assert ["32,768 tokens or more" in warning for warning in warnings] == ([True] if role == "system" else [])
    assert max(lengths) < (300_000 if role == "system" else 10_000)


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_text_that_starts_with_bos_gets_no_second(name, corpus):
    tokenizer = tiny.make_tokenizer()
    content = "<s>the old mill grinds" if name == "a.txt" else [{"text": "<s>the old mill grinds"}]
    [sample] = tokens.tokenize(corpus(name, content), tokenizer).samples
    assert tokenizer.decode(sample).strip() == "<s>the old mill grinds"
