"""What a chat template makes of chats, and what it leaves out."""

import json
import re
from types import SimpleNamespace

import pytest
import tiny

from hyperquant import RequestError, RunError
from hyperquant.text.tokens import chat_tokens, template_warnings, tokenize

TOOLS = [{"type": "function", "function": {"name": "find"}}]
CALL = {"id": "a", "type": "function", "function": {"name": "find", "arguments": '{"town": "north"}'}}
LOG = {
    "tools": TOOLS,
    "messages": [
        {"role": "system", "content": "be brief"},
        {"role": "user", "content": "the mill"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "seven"},
        {"role": "assistant", "content": "grinds", "reasoning_content": "hm"},
    ],
}
WRITES = {
    "tool definitions": "{% if loop.first and tools %}{{ tools | tojson }}\n{% endif %}",
    "system messages": "{% if m.role == 'system' %}system: {{ m.content }}\n{% endif %}",
    "user messages": "{% if m.role == 'user' %}user: {{ m.content }}\n{% endif %}",
    "tool calls": "{% for call in m.tool_calls %}call: {{ call.function | tojson }}\n{% endfor %}",
    "tool replies": "{% if m.role == 'tool' %}{{ m.tool_call_id }}: {{ m.content }}\n{% endif %}",
    "reasoning": "{% if m.reasoning_content %}({{ m.reasoning_content }}) {% endif %}",
    "assistant messages": "{% if m.role == 'assistant' and m.content %}assistant: {{ m.content }}\n{% endif %}",
}


def with_template(template):
    tokenizer = tiny.make_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def tool_aware(without=None):
    body = "".join(piece for kind, piece in WRITES.items() if kind != without)
    return with_template("{{ bos_token }}{% for m in messages %}" + body + "{% endfor %}")


def fed(corpus, tokenizer):
    return [tokenizer.decode(sample) for sample in tokenize(corpus, tokenizer).samples]


def kinds_left_out(corpus, tokenizer):
    return re.findall(r"leaves out ([\w ]+),", " ".join(template_warnings(corpus, tokenizer)))


def test_tools_calls_and_replies_are_all_fed(corpus):
    log, tokenizer = corpus("a.jsonl", [LOG]), tool_aware()
    assert template_warnings(log, tokenizer) == []
    assert fed(log, tokenizer) == [
        f"<s>{json.dumps(TOOLS)}\nsystem: be brief\nuser: the mill\n"
        'call: {"name": "find", "arguments": {"town": "north"}}\na: seven\n(hm) assistant: grinds\n'
    ]


@pytest.mark.parametrize("kind", WRITES)
def test_whatever_a_template_ignores_is_a_warning(corpus, kind):
    [warning] = template_warnings(corpus("a.jsonl", [{"text": "plain"}, LOG, LOG]), tool_aware(without=kind))
    assert warning.startswith(f"a.jsonl, rows 2, 3: The model's chat template leaves out {kind},")


def test_a_tokenizer_that_does_not_pass_tools_on_is_noticed(corpus):
    real = tool_aware()
    served = SimpleNamespace(
        chat_template="any",
        encode=real.encode,
        apply_chat_template=lambda chat, **_: real.apply_chat_template(chat, tokenize=False),
    )
    assert kinds_left_out(corpus("a.jsonl", [LOG]), served) == ["tool definitions"]


def test_a_separate_template_for_tools_is_used(corpus):
    tokenizer = with_template({"default": tiny.CHAT_TEMPLATE, "tool_use": tool_aware().chat_template})
    assert kinds_left_out(corpus("a.jsonl", [LOG]), tokenizer) == []


def test_samples_that_hold_only_the_tools_are_refused(corpus):
    tokenizer = tool_aware()
    preamble = len(tokenizer.encode(f"{json.dumps(TOOLS)}\nsystem: be brief\nuser: "))
    with pytest.raises(RequestError, match=f"up to {preamble} tokens. Raise recipe.calibration.seq_len"):
        template_warnings(corpus("a.jsonl", [LOG], seq_len=preamble), tokenizer)
    assert template_warnings(corpus("a.jsonl", [LOG], seq_len=preamble + 1), tokenizer) == []


@pytest.mark.parametrize("refusal", ["raise_exception('No tools')", "'a' + messages[2].tool_calls[0]"])
@pytest.mark.parametrize("step", [tokenize, template_warnings])
def test_a_chat_that_the_template_refuses_is_named(corpus, refusal, step):
    tokenizer = with_template("{% if tools %}{{ " + refusal + " }}{% endif %}" + tiny.CHAT_TEMPLATE)
    with pytest.raises(RunError, match="row 2: The model's chat template refuses"):
        step(corpus("a.jsonl", [{"messages": LOG["messages"][:2]}, LOG]), tokenizer)


def test_a_template_that_reads_only_parts_gets_parts(corpus):
    tokenizer = with_template("{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %};{% endfor %}")
    assert fed(corpus("a.jsonl", [{"messages": LOG["messages"][:2]}]), tokenizer) == ["be brief;the mill;"]
    assert tokenizer.decode(chat_tokens(LOG["messages"][:2], tokenizer)) == "be brief;the mill;"


@pytest.mark.parametrize(
    ("template", "prompt", "completion", "text"),
    [
        (tiny.CHAT_TEMPLATE, "the mill", " grinds", "<s>user: the mill\nassistant: grinds\n"),
        (tiny.CHAT_TEMPLATE, "user: the mill\nassistant:", " grinds", "<s>user: the mill\nassistant: grinds"),
        (tiny.CHAT_TEMPLATE, "", " grinds", "<s>grinds"),
        (None, "the mill", " grinds", "<s>the mill grinds"),
        (None, "the mill", "grinds", "<s>the mill\ngrinds"),
    ],
)
def test_a_prompt_and_its_completion_are_both_fed(corpus, template, prompt, completion, text):
    pairs, tokenizer = corpus("a.jsonl", [{"prompt": prompt, "completion": completion}]), with_template(template)
    assert (fed(pairs, tokenizer), template_warnings(pairs, tokenizer)) == ([text], [])


@pytest.mark.parametrize("given", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("read", ["reasoning_content", "reasoning", "thinking"])
def test_thoughts_reach_the_template_under_whichever_name_it_reads(given, read, corpus):
    tokenizer = with_template("{% for m in messages %}{{ m." + read + " }}|{{ m.content }};{% endfor %}")
    turns = [{"role": "user", "content": "the mill"}, {"role": "assistant", "content": "grinds", given: "hm"}]
    assert fed(corpus("a.jsonl", [{"messages": turns}]), tokenizer) == ["|the mill;hm|grinds;"]
