"""Fidelity by kind of text, its intervals, the chat template's share, and the places of most disagreement."""

import json
from pathlib import Path

import numpy
import pytest
import tiny
import torch

from hyperquant.core.run_files import read_result
from hyperquant.evaluate.fidelity import compare_logits, graded
from hyperquant.evaluate.intervals import SampleSums, means_of_samples
from hyperquant.formats.exporter import Exporter
from hyperquant.runtime.stream import Stream
from hyperquant.text.graded import graded_tokens, written_by_template
from hyperquant.text.tokens import Text, chat_tokens

TEMPLATE = (
    "<s>system: Be brief, and kind to every miller.</s>"
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
)


@pytest.fixture(scope="module")
def tokenizer():
    made = tiny.make_tokenizer()
    made.chat_template = TEMPLATE
    return made


def chat(tokenizer):
    turns = [{"role": "user", "content": "the old mill"}, {"role": "assistant", "content": "grinds bread"}]
    return chat_tokens(turns, tokenizer)


def compared(samples, moves):
    """Both models choose token 5, but the export's logit for token 7 is raised where `moves` says."""
    source = [torch.zeros(len(sample), 320).index_fill_(1, torch.tensor(5), 4) for sample in samples]
    export = [logits.clone() for logits in source]
    for (number, position), logit in moves.items():
        export[number][position, 7] = logit
    return compare_logits(samples, source, export)


def test_only_what_the_template_wrote_is_marked_even_in_a_cut_sample(tokenizer):
    plain = tokenizer.encode("the user of the mill\nis kind")
    samples = [chat(tokenizer), chat(tokenizer)[3:20], plain]
    left = []
    for sample, flags in zip(samples, written_by_template(samples, tokenizer), strict=True):
        left.append(tokenizer.decode([token for token, flag in zip(sample[1:], flags[1:], strict=True) if not flag]))
    assert left == ["the old millgrinds bread", "", "the user of the mill\nis kind"]


def test_each_kind_and_each_place_gets_its_own_tokens(tokenizer):
    samples = [tokenizer.encode(sentence) for sentence in tiny.sentences(4, shortest=8, longest=16)]
    fidelity = graded(
        compared(samples, {(1, 2): 9, (3, 4): 6}), "t", Text.numbered(samples, kinds=["prose", "code"] * 2), tokenizer
    )
    prose, code = fidelity.kinds
    assert (prose.kl, prose.top1, code.samples) == (0, 1, 2)
    assert code.tokens == len(samples[1]) + len(samples[3]) - 2
    assert code.kl * code.tokens == pytest.approx(fidelity.kl * fidelity.tokens)
    assert code.top1 == 1 - 2 / code.tokens

    worst, second = fidelity.disagreements
    assert (worst.context, second.context) == (tokenizer.decode(samples[1][:3]), tokenizer.decode(samples[3][:5]))
    assert (worst.kind, worst.source.token, worst.export.token) == ("code", *map(tokenizer.decode, ([5], [7])))
    assert worst.source.probability == pytest.approx(numpy.exp(4) / (numpy.exp(4) + 319), rel=1e-5)
    assert worst.export.probability == pytest.approx(numpy.exp(9) / (numpy.exp(9) + numpy.exp(4) + 318), rel=1e-5)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (TEMPLATE, "grinds bread</s>"),
        ("{% for m in messages %}<s>[{{ m.role }}] says:\n{{ m.content }}</s>\n{% endfor %}", "grinds bread</s>"),
        ("{% for m in messages %}### The {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}", "grinds bread"),
    ],
)
def test_in_a_chat_only_the_replies_are_graded(template, expected):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = template
    [flags] = graded_tokens([chat(tokenizer)], tokenizer)
    graded_ids = [token for token, flag in zip(chat(tokenizer)[1:], flags[1:], strict=True) if flag]
    assert tokenizer.decode(graded_ids).strip() == expected


def test_a_loss_in_the_template_is_reported_apart_from_the_grade(tokenizer):
    samples = [chat(tokenizer), tokenizer.encode(tiny.sentences(1, shortest=200, longest=200)[0])]
    with_it, without = (
        graded(compared(samples, moves), "t", Text.numbered(samples), tokenizer)
        for moves in ({(0, 4): 30, (1, 9): 5}, {(1, 9): 5})
    )
    assert (with_it.kl, with_it.top1) == (without.kl, without.top1)
    assert with_it.template.kl > 10 * with_it.kl > 0 == without.template.kl
    assert [place.context for place in with_it.disagreements] == [tokenizer.decode(samples[1][:10])]


@pytest.mark.parametrize("counts", [(3, 3, 3, 3, 2, 2), (16,), (1, 4)])
def test_the_intervals_cover_the_true_mean(counts):
    randomness = numpy.random.default_rng(0)
    covered = []
    for _ in range(500):
        truths = randomness.uniform(0.01, 0.5, len(counts))
        groups = []
        for count, truth in zip(counts, truths, strict=True):
            tokens = randomness.integers(128, 256, count)
            groups.append(SampleSums(tokens * truth * randomness.gamma(10, 1 / 10, count), tokens))
        covered += [low < truth < high for truth, (low, high) in zip(truths, means_of_samples(groups), strict=True)]
    assert 0.92 < numpy.mean(covered) < 0.98


def test_one_sample_has_no_interval():
    assert means_of_samples([SampleSums(numpy.array([1.0]), numpy.array([9]))]) == [None]


@pytest.mark.slow
def test_kinds_stay_with_their_samples_when_a_format_drops_one(model, cli, monkeypatch):
    words = ["recipe=ptpc_fp8", "gpu=mi300x", f"model={model()}", "output_dir=run"]
    assert cli(*words, "recipe.evaluation.samples=6", "recipe.evaluation.seq_len=512").code == 0
    kinds = {kind.kind: kind.kl for kind in read_result(Path("run")).fidelity.kinds}
    assert set(kinds) == {"prose", "chat", "code", "maths", "languages", "tools"}

    seen = []

    def without_the_first(_self, _folder, samples):
        seen.extend(samples)
        return [sample for sample in samples if sample != seen[0]]

    monkeypatch.setattr(Exporter, "as_read", without_the_first)
    assert cli("evaluate", "run").code == 0
    del kinds[next(iter(kinds))]
    assert {kind.kind: kind.kl for kind in read_result(Path("run")).fidelity.kinds} == pytest.approx(kinds, rel=0.02)


@pytest.mark.slow
def test_on_request_a_users_text_is_quoted_as_text_in_the_page_and_not_in_the_card(model, cli):
    rows = [{"text": f"<zq>{'<zq>' * number} &zq; <zq>"} for number in range(2, 6)]
    Path("private.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = ["recipe=ptpc_fp8", "gpu=mi300x", f"model={model()}", "recipe.evaluation.text=private.jsonl"]
    words.append("quote_text=true")
    assert cli(*words, "output_dir=run").code == 0
    fidelity = read_result(Path("run")).fidelity
    assert (fidelity.kinds, fidelity.samples) == ((), 4)
    assert any("<zq>" in place.context for place in fidelity.disagreements)
    page = Path("run/report.html").read_text()
    assert ("<zq" in page, "not sorted into kinds" in page) == (False, True)
    assert "zq" not in Path("run/model/README.md").read_text()


def test_each_range_of_positions_gets_its_own_tokens_however_the_logits_are_cut(tokenizer):
    samples = [[9] * 1200, [9] * 600]
    comparison = compared(samples, {(0, 255): 9, (0, 1024): 9, (1, 512): 9})
    fidelity = graded(comparison, "t", Text.numbered(samples), tokenizer)
    assert [(part.first, part.last, part.tokens) for part in fidelity.positions] == [
        (1, 256, 512),
        (257, 512, 512),
        (513, 1024, 599),
        (1025, 1199, 175),
    ]
    sums = [part.kl * part.tokens / comparison.kl.max() for part in fidelity.positions]
    assert sums == pytest.approx([1, 0, 1, 1], abs=1e-4)
    assert not graded(compared([[9] * 512], {}), "t", Text.numbered([[9] * 512]), tokenizer).positions


@pytest.mark.slow
def test_a_long_samples_logits_come_in_runs_with_the_same_figures(model, cli, monkeypatch):
    source = model(max_position_embeddings=4096)
    long = ["recipe.evaluation.samples=1", "recipe.evaluation.seq_len=1500"]
    lengths = []
    logits_at = Stream.logits_at

    def noting(*args):
        logits = logits_at(*args)
        lengths.append(logits.shape[1])
        return logits

    monkeypatch.setattr(Stream, "logits_at", noting)
    assert cli("recipe=ptpc_fp8", "gpu=mi300x", f"model={source}", *long, "output_dir=run").code == 0
    in_runs = read_result(Path("run")).fidelity
    assert max(lengths) == 1024
    assert "Fidelity by position" in Path("run/report.html").read_text()

    monkeypatch.setattr("hyperquant.formats.exporter.POSITIONS_AT_ONCE", 4096)
    assert cli("evaluate", "run").code == 0
    assert max(lengths) == 1500
    whole = read_result(Path("run")).fidelity
    assert [part.kl for part in in_runs.positions] == pytest.approx([part.kl for part in whole.positions], rel=1e-3)
