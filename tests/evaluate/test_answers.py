"""recipe.evaluation.answers: the faults of generated answers, their intervals, and the gate."""

import json
import shutil
from pathlib import Path

import numpy
import pytest
import tiny
import torch
import transformers
from helpers import edit_json, result_in
from local_server import serving

from hyperquant.config.schema import Evaluation
from hyperquant.evaluate.answers import (
    Written,
    _generate_here,
    calls_a_tool,
    fault_rows,
    length_row,
    loops,
    starts_sound_json,
)
from hyperquant.evaluate.intervals import difference_of_shares
from hyperquant.text.prompts import read_prompts

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SHORT = ["recipe.evaluation.answer_tokens=6", "recipe.evaluation.limit=12"]


@pytest.fixture(scope="module")
def chatty(model, tmp_path_factory):
    folder = shutil.copytree(model(), tmp_path_factory.mktemp("chatty") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def tokenizer(chatty):
    return transformers.AutoTokenizer.from_pretrained(chatty)


@pytest.mark.parametrize(
    ("tokens", "is_a_loop"),
    [
        ([1] * 40, True),
        ([*range(20)] * 4, True),
        ([*range(100, 250), *[1, 2, 3] * 35], True),
        ([*range(200)], False),
        ([*range(50)] * 2, False),
        ([1] * 20, False),
        ([], False),
    ],
)
def test_a_loop_is_found_wherever_it_starts(tokens, is_a_loop):
    assert loops(tokens) == is_a_loop


@pytest.mark.parametrize(
    ("text", "is_sound"),
    [
        ('Here it is [in JSON]:\n```json\n{"a": [1, 2]}\n```', True),
        ('["red", "blue"] are the colours.', True),
        ("[true]", True),
        ("[]", True),
        ('{"a": {"b": 1}', False),
        ("{'a': 1}", False),
        ("red and blue", False),
        ("[" * 100_000, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_json_must_parse_from_its_start(text, is_sound):
    assert starts_sound_json(text) == is_sound


@pytest.mark.parametrize(
    ("text", "is_sound"),
    [
        ('<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>', True),
        ('[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}', True),
        ("<function=get_weather><parameter=city>Oslo</parameter></function>", True),
        ('[get_weather(city="Oslo")]', True),
        ('{"name": "get_weather", "arguments": {"city": "Oslo"}', False),
        ('{"name": "get_weather", "arguments": {"cityy": "Oslo"}}', False),
        ('{"name": "get_wether", "arguments": {"city": "Oslo"}}', False),
        ("It is sunny in the city.", False),
    ],
)
def test_a_call_is_recognized_in_each_familys_form(text, is_sound):
    assert calls_a_tool(text, {"get_weather": ["city"]}) == is_sound


@pytest.mark.parametrize(("only_first", "only_second", "total"), [(0.1, 0.1, 96), (0.3, 0.05, 96), (0.2, 0.1, 20)])
def test_the_interval_of_a_difference_covers_the_truth(only_first, only_second, total):
    draws = numpy.random.default_rng(0).multinomial(total, [only_first, only_second, 0], size=2000)
    intervals = [difference_of_shares(first, second, total) for first, second, _ in draws]
    assert 0.93 < numpy.mean([low <= only_first - only_second <= high for low, high in intervals]) < 0.99


def test_only_a_clear_worsening_misses():
    def misses(before, after):
        return fault_rows(*([{"loops": at < count} for at in range(96)] for count in (before, after)))[0].missed

    assert [misses(10, 10), misses(10, 14), misses(10, 25), misses(40, 5)] == [False, False, True, False]
    usual = [Written("", 20 + at, True) for at in range(96)]
    for factor, is_missed in [(1.1, False), (1.4, True), (0.5, False)]:
        assert length_row(usual, [Written("", int(factor * it.tokens), True) for it in usual]).missed == is_missed


def test_built_in_prompts_offer_their_tools_even_if_the_template_has_no_place_for_them(tokenizer):
    prompts, _ = read_prompts(Evaluation(answers=True), tokenizer)
    assert (len(prompts), sum(it.wants_json for it in prompts), sum(bool(it.tools) for it in prompts)) == (96, 20, 20)
    for prompt in prompts:
        fed = tokenizer.decode(prompt.tokens)
        assert fed.endswith(f"{prompt.words}</s><s>assistant\n")
        assert all(name in fed for name in prompt.tools)
    few, _ = read_prompts(Evaluation(answers=True, limit=60), tokenizer)
    assert (len(few), any(it.tools for it in few)) == (60, True)


def test_a_users_reply_is_not_fed_and_says_what_form_is_wanted(tokenizer):
    ask = {"role": "user", "content": "the mill"}
    rows = [
        [ask],
        [ask, {"role": "assistant", "content": '{"bread": 1}'}],
        [ask, {"role": "assistant", "content": "no"}],
    ]
    Path("chats.jsonl").write_text("\r\n".join(json.dumps({"messages": row}) for row in rows), encoding="utf-8-sig")
    Path("lines.txt").write_text("the mill\r\n\r\nthe mill\r\nthe mill\r\n", encoding="utf-8-sig")
    for file, wants_json in [("chats.jsonl", [False, True, False]), ("lines.txt", [False] * 3)]:
        prompts, _ = read_prompts(Evaluation(answers=str(Path(file).resolve())), tokenizer)
        assert [prompt.wants_json for prompt in prompts] == wants_json
        assert {tokenizer.decode(prompt.tokens) for prompt in prompts} == {"<s>user\nthe mill</s><s>assistant\n"}


@pytest.mark.slow
def test_a_padded_batch_answers_as_each_prompt_does_alone_and_with_no_penalty(chatty, tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(chatty, dtype=torch.float32)
    prompts = [tokenizer.encode(sentence) for sentence in tiny.sentences(4, shortest=2, longest=12)]
    alone = [model.generate(torch.tensor([it]), max_new_tokens=70, do_sample=False)[0, len(it) :] for it in prompts]
    end = int(alone[0][40])
    model.generation_config.update(eos_token_id=[end], repetition_penalty=9.0)
    for ids, answer in zip(alone, _generate_here(model, tokenizer, prompts, 70, 3, lambda: None), strict=True):
        ids = ids.tolist()
        length = ids.index(end) if end in ids else None
        assert (answer.text, answer.has_ended) == (tokenizer.decode(ids[:length]), length is not None)


def test_answers_to_the_users_prompts_are_counted_and_never_stored(quantized, chatty, cli):
    shutil.copytree(quantized(chatty, "recipe.evaluation.answers=true", *SHORT).run_folder, "run")
    assert len(result_in("run")["answers"]["pairs"]) == 4
    assert "most new faults" in Path("run/report.html").read_text()

    Path("mine.txt").write_text("a secret question\nanother secret\n")
    done = cli("evaluate", "run", "recipe.evaluation.answers=mine.txt")
    assert done.code == 0, done.err
    assert (result_in("run")["answers"]["prompts"], result_in("run")["answers"]["pairs"]) == (2, [])
    for file in ("result.json", "report.html", "hyperquant.log", "model/README.md"):
        assert "secret" not in Path("run", file).read_text()
    assert str(Path.cwd()) not in Path("run/model/README.md").read_text() + Path("run/report.html").read_text()


def test_a_server_with_no_logprobs_is_judged_by_its_answers(quantized, chatty, cli):
    shutil.copytree(quantized(chatty, "recipe.evaluation.answers=true", *SHORT).run_folder, "run")
    before = result_in("run")["answers"]
    longer = ["evaluate", "run", "recipe.evaluation.answers=false", "recipe.evaluation.answer_tokens=40"]
    with (
        serving(logits=False, write=lambda *_: "the mill") as source,
        serving(logits=False, write=lambda _prompt, count: "mill " * count) as looping,
    ):
        both = ["recipe.evaluation.answers=true", *longer[3:], f"source_url={source.url}"]
        done = cli("evaluate", "run", *both, f"export_url={looping.url}")
        assert (done.code, "no log-probabilities" in done.out) == (4, True), done.err
        [loop, *_] = result_in("run")["server"]["answers"]["faults"]
        assert (loop["source"], loop["export"], loop["missed"]) == (0, 12, True)
        assert (result_in("run")["status"], result_in("run")["answers"]) == ("done", before)

        assert cli("evaluate", "run", *both, f"export_url={source.url}").code == 2
        done = cli(*longer, f"export_url={looping.url}")
        assert result_in("run")["server"]["answers"]["backends"] == ["transformers", "server"], done.err


@pytest.mark.slow
def test_clearly_worse_answers_miss_the_gate(chatty, cli):
    # The source ends at once, and the export never.
    everything = transformers.GenerationConfig(eos_token_id=list(range(320)))
    source = shutil.copytree(chatty, "source")
    everything.save_pretrained(source)
    made = cli("recipe=ptpc_fp8", "gpu=mi300x", "model=source", "output_dir=made", *SHORT)
    assert made.code == 0, made.err
    transformers.GenerationConfig().save_pretrained("made/model")
    done = cli("evaluate", "made", "recipe.evaluation.answers=true")
    assert (done.code, result_in("made")["status"]) == (4, "gate_missed"), done.err
    assert "The export never ends in 12 of 12 answers, against the source's 0." in result_in("made")["error"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["recipe.evaluation.answers=nowhere.txt"], "is no file of prompts"),
        (["recipe.evaluation.answers=true", "recipe.evaluation.answer_tokens=100000"], "it must fit in"),
        (["recipe.evaluation.answers=true", "recipe.evaluation.backend=server"], "running servers"),
    ],
)
def test_what_cannot_be_answered_is_refused_before_quantizing(words, said, chatty, cli):
    done = cli("recipe=ptpc_fp8", "gpu=mi300x", f"model={chatty}", "output_dir=run", *words)
    assert (done.code, said in done.err, Path("run/model").exists()) == (2, True, False), done.err


@pytest.mark.slow
def test_a_stretched_rope_leaves_room_for_longer_answers(chatty, cli):
    stretched = {"rope_type": "linear", "factor": 8.0, "rope_theta": 10_000.0}
    shutil.copytree(chatty, "source")
    edit_json(Path("source/config.json"), lambda it: it.update(max_position_embeddings=16, rope_parameters=stretched))
    Path("mine.txt").write_text("the mill\nthe old mill\n")
    words = ["recipe=ptpc_fp8", "gpu=mi300x", "model=source", "recipe.evaluation.text=null"]
    words += ["recipe.evaluation.answers=mine.txt", "output_dir=run"]
    done = cli(*words, "recipe.evaluation.answer_tokens=128")
    assert (done.code, "it must fit in 128" in done.err) == (2, True), done.err
    done = cli(*words, "recipe.evaluation.answer_tokens=20")
    assert done.code == 0, done.err
    assert result_in("run")["answers"]["most_tokens"] == 20
