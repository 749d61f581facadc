"""The built-in text."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
import tiny
from helpers import ROOT

from hyperquant.config import recipes
from hyperquant.config.compose import request_from
from hyperquant.config.schema import TextChoice
from hyperquant.text import general
from hyperquant.text.sources import TextSource, resolve_text

KINDS = {"prose", "chat", "code", "maths", "languages", "tools"}
TURN = "[{{ m.role }}]{{ m.content }}"
CALLS = "{% for call in m.tool_calls %}[call]{{ call.function | tojson }}{% endfor %}"
TOOLS = "{% for tool in tools or [] %}[offer]{{ tool.function | tojson }}{% endfor %}"


def template(turn=TURN, start="", refused=()):
    refusal = "{% if m.role in " + repr(list(refused)) + " %}{{ raise_exception('No.') }}{% endif %}"
    return "{{ bos_token }}" + start + "{% for m in messages %}" + refusal + turn + "{% endfor %}"


def rows(purpose):
    return list(map(json.loads, (ROOT / f"conf/general/{purpose}.jsonl").read_bytes().splitlines()))


def said(row):
    return row.get("text") or " ".join(message["content"] for message in row["messages"])


def source(purpose="calibration", **choice):
    return TextSource(purpose, "general", TextChoice(**choice))


def texts_of(*words):
    recipe, problems = resolve_text(request_from(["gpu=mi300x", *words]).recipe)
    assert problems == []
    return recipe.calibration.dataset, recipe.evaluation.text


@pytest.fixture
def tokenizer():
    return tiny.make_tokenizer()


def test_no_passage_is_in_both_parts():
    def passages(purpose):
        found = set()
        for row in rows(purpose):
            words = re.findall(r"[^\W\d]+", said(row).lower())
            found.update(zip(*(words[shift:] for shift in range(10)), strict=False))
        return found

    assert passages("calibration") & passages("evaluation") == set()


@pytest.mark.parametrize("purpose", ["calibration", "evaluation"])
@pytest.mark.parametrize("seed", [0, 1])
def test_any_number_of_samples_is_a_fair_mixture(purpose, seed, tokenizer):
    kinds = general.mix(source(purpose, samples=40, seq_len=64, seed=seed), tokenizer).kinds
    shares = Counter(row["kind"] for row in rows(purpose))
    assert set(kinds[:6]) == KINDS == set(shares)
    for count in range(1, 41):
        for kind in KINDS:
            assert abs(kinds[:count].count(kind) - count * shares[kind] / shares.total()) < 1.5


def test_a_sample_starts_a_row_of_its_kind_and_the_seed_chooses_which(tokenizer):
    mixture = general.mix(source(samples=12, seq_len=400), tokenizer)
    starts = {kind: [] for kind in KINDS}
    for row in rows("calibration"):
        turns = [f"{message['role']}: {message['content']}\n" for message in row.get("messages", ())]
        starts[row["kind"]].append("<s>" + row.get("text", "".join(turns)))
    for sample, kind in zip(mixture.samples, mixture.kinds, strict=True):
        text = tokenizer.decode(sample)[:18]
        assert kind == "tools" or any(start.startswith(text) for start in starts[kind])
    assert mixture.samples[:4] == general.mix(source(samples=4, seq_len=400), tokenizer).samples
    assert mixture.samples != general.mix(source(samples=12, seq_len=400, seed=1), tokenizer).samples


def test_every_machine_gets_these_rows_and_this_date(tokenizer):
    tokenizer.chat_template = template(start="{{ strftime_now('%Y-%m-%d') }}")
    samples = general.mix(source(samples=2, seq_len=48), tokenizer).samples
    starts = [tokenizer.decode(sample)[:31] for sample in samples]
    assert starts == ["<s>Metropolis is a 1927 German ", "<s>2026-01-01[user]Got an offer"]


@pytest.mark.parametrize(("samples", "seq_len"), [(1, 2), (200, 16), (8, 4096), (1, 50_000)])
def test_the_full_amount_comes_in_equal_windows_with_one_bos(samples, seq_len, tokenizer):
    mixture = general.mix(source(samples=samples, seq_len=seq_len), tokenizer)
    assert [(len(sample), sample[0], sample.count(0)) for sample in mixture.samples] == [(seq_len, 0, 1)] * samples
    assert mixture.warnings == []


@pytest.mark.slow
def test_too_large_an_amount_gives_all_of_the_text_once_and_a_warning(tokenizer):
    tokenizer.chat_template = None
    whole = general.mix(source("evaluation", samples=1, seq_len=100_000), tokenizer)
    cut = general.mix(source("evaluation", samples=1000, seq_len=300), tokenizer)
    assert Counter(whole.samples[0][1:]) == Counter(token for sample in cut.samples for token in sample[1:])
    text = tokenizer.decode(whole.samples[0])
    assert {text.count(row.get("text") or row["messages"][-1]["content"]) for row in rows("evaluation")} == {1}
    assert set(map(len, cut.samples[:-1])) == {300}
    [warning] = cut.warnings
    assert f"only {sum(map(len, cut.samples)):,} of the 300,000 evaluation tokens" in warning


@pytest.mark.parametrize(
    ("chat_template", "present", "absent"),
    [
        (template(TURN + CALLS, TOOLS), ["[offer]", "[call]", "[tool]", "[system]"], ["You can call"]),
        (template(TURN + CALLS, TOOLS, ["system"]), ["[offer]", "[call]", "[tool]"], ["You can call"]),
        (template(TURN, TOOLS), ["[offer]", '[assistant]{"name"', "[tool]"], ["You can call"]),
        (template(TURN + CALLS, TOOLS, ["tool"]), ["[system]You can call", '[user]{"'], ["[offer]"]),
        (template(), ["[system]You can call", '[assistant]{"name"'], ["[tool]"]),
        (template(refused=["system", "tool"]), ["[user]You can call"], ["User: "]),
        (template("{% if m.role != 'system' %}" + TURN + "{% endif %}"), ["[user]You can call"], ["User: "]),
        (None, ["System: You can call", "\n\nAssistant: "], ["[user]"]),
    ],
    ids=["all", "no system", "no calls", "no tool role", "no tools", "two roles", "drops system", "no template"],
)
def test_every_template_gets_all_of_each_chat(chat_template, present, absent, tokenizer):
    tokenizer.chat_template = chat_template
    mixture = general.mix(source("evaluation", samples=1, seq_len=100_000), tokenizer)
    text = tokenizer.decode(mixture.samples[0])
    for row in rows("evaluation"):
        for message in row.get("messages", ()):
            assert message["content"] in text
        for tool in row.get("tools", ()):
            assert text.count(f'"name": "{tool["function"]["name"]}"') == 2
    assert [mark for mark in present if mark not in text] == []
    assert [mark for mark in absent if mark in text] == []
    assert not any("template" in warning for warning in mixture.warnings)


@pytest.mark.parametrize("chat_template", [template(refused=["assistant"]), "{{ messages[0].content }}", "{% oops"])
def test_a_template_that_takes_no_chat_gives_plain_text_and_a_warning(chat_template, tokenizer):
    tokenizer.chat_template = chat_template
    mixture = general.mix(source(), tokenizer)
    tokenizer.chat_template = None
    assert mixture.samples == general.mix(source(), tokenizer).samples
    [warning] = mixture.warnings
    assert "fed as plain text" in warning


def test_a_templates_long_preamble_is_cut_so_that_chats_differ(tokenizer):
    tokenizer.chat_template = template(start="Be good. " * 100)
    mixture = general.mix(source(seq_len=128), tokenizer)
    assert len(set(map(tuple, mixture.samples))) == 16
    chat = mixture.samples[mixture.kinds.index("chat")]
    assert re.fullmatch(r"<s>Be good.*\[user\]", tokenizer.decode(chat[:64]))
    [warning] = mixture.warnings
    enough = int(re.search(r"seq_len from 128 to (\d+)", warning)[1])
    assert general.mix(source(seq_len=enough), tokenizer).warnings == []


@pytest.mark.parametrize("name", recipes.available())
def test_every_shipped_recipe_uses_it(name):
    keys = recipes.load(name)[0]
    assert keys["evaluation"]["text"] == "general"
    assert keys["calibration"]["dataset"] == ("pileval" if "model" in keys else "general")


@pytest.mark.slow
def test_it_is_the_default_in_words_and_in_recipes():
    Path("mine.yaml").write_text("scheme: fp8")
    assert texts_of("quantize=fp8, 8 samples") == ("general", "general")
    assert texts_of("quantize=fp8, self calibration") == ("self", "general")
    assert texts_of("recipe=mine.yaml") == texts_of("recipe=mine.yaml", "quantize=gptq") == ("general", "general")


@pytest.mark.parametrize("make", [Path.touch, Path.mkdir])
def test_the_name_wins_over_a_users_path_and_a_dot_means_the_path(make):
    make(Path("general"))
    Path("general.txt").write_text("the mill")
    Path("mine.yaml").write_text("scheme: fp8\ncalibration: {dataset: general}\nevaluation: {text: general.txt}")
    assert texts_of("recipe=mine.yaml") == ("general", str(Path("general.txt").resolve()))
    [problem] = resolve_text(request_from(["gpu=mi300x", "quantize=fp8, calibrate on ./general"]).recipe)[1]
    assert problem.message.startswith(str(Path("general").resolve()))


@pytest.mark.parametrize("name", ["general", "SELF"])
def test_perplexity_needs_a_running_text(name, cli, model):
    done = cli("recipe=fp8", "gpu=mi300x", f"model={model()}", f"recipe.evaluation.perplexity={name}")
    assert done.code == 2
    assert "not one running text" in done.err
    assert "no file" not in done.err


def test_a_job_learns_from_the_full_amount_and_warns_of_nothing(quantized):
    words = ["recipe.calibration.dataset=general", "recipe.evaluation.text=GENERAL", "recipe.calibration.seq_len=64"]
    result = quantized("llama", *words, recipe="int4_gptq")
    assert (result.calibration.tokens, result.fidelity.tokens + result.fidelity.ungraded_tokens) == (8 * 64, 4 * 255)
    assert (result.fidelity.text, result.warnings) == ("general", ())
    assert not any("Sampling" in stage for stage in result.seconds)
