"""The shapes of logs and of fine-tuning data, and what is said about the rest of a row."""

import csv
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from hyperquant import RequestError
from hyperquant.text.messages import Conversation


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts, kind="text"):
    return [{"type": kind, "text": text} for text in texts]


SYSTEM, USER, REPLY = says("system", "be brief"), says("user", "the mill"), says("assistant", "grinds")
SCHEMA = {"type": "object", "properties": {"town": {"type": "string"}}}
FUNCTION = {"name": "find", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
ID = "call00001"
CALL = {"name": "find", "arguments": '{"town": "north"}'}
PARSED_CALL = {"name": "find", "arguments": {"town": "north"}}
LOGGED = [
    says("developer", "be brief"),
    says("user", parts("the mill")),
    says("assistant", None, tool_calls=[{"id": ID, "type": "function", "function": CALL}]),
    says("tool", "seven", tool_call_id=ID),
]
REQUEST = {"model": "m", "messages": LOGGED, "tools": TOOLS}
RESPONSE = {"id": "r", "choices": [{"index": 0, "message": REPLY | {"refusal": None, "tool_calls": None}}]}
WITH_TOOLS = Conversation(
    [
        SYSTEM,
        USER,
        says("assistant", "", tool_calls=[{"id": ID, "type": "function", "function": PARSED_CALL}]),
        says("tool", "seven", tool_call_id=ID),
        REPLY,
    ],
    TOOLS,
)
LOGS = {
    "fine-tuning": {"messages": [*LOGGED, REPLY], "tools": TOOLS},
    "pair": {"request": REQUEST, "response": RESPONSE},
    "flat pair": REQUEST | {"response": RESPONSE},
    "merged pair": REQUEST | RESPONSE,
    "bare reply": REQUEST | {"response": "grinds"},
    "batch": {"custom_id": "1", "body": REQUEST, "response": {"status_code": 200, "body": RESPONSE}},
    "proxy": {"request": {"url": "/v1", "body": json.dumps(REQUEST)}, "response": {"body": json.dumps(RESPONSE)}},
    "functions": {
        "functions": [FUNCTION],
        "messages": [SYSTEM, USER, says("assistant", None, function_call=CALL), says("function", "seven"), REPLY],
    },
    "sharegpt": {
        "system": "be brief",
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            {"from": "human", "value": "the mill"},
            {"from": "function_call", "value": json.dumps(PARSED_CALL)},
            {"from": "observation", "value": "seven"},
            {"from": "gpt", "value": "grinds"},
        ],
    },
    "anthropic": {
        "request": {
            "system": parts("be brief"),
            "tools": [{"name": "find", "input_schema": SCHEMA}],
            "messages": [
                USER,
                says("assistant", [{"type": "tool_use", "id": ID, "name": "find", "input": {"town": "north"}}]),
                says("user", [{"type": "tool_result", "tool_use_id": ID, "content": parts("seven")}]),
            ],
        },
        "response": says("assistant", parts("grinds"), type="message", id="r"),
    },
    "responses": {
        "request": {
            "instructions": "be brief",
            "tools": [{"type": "function"} | FUNCTION],
            "input": [
                says("user", parts("the mill", kind="input_text")),
                {"type": "function_call", "id": "item", "call_id": ID} | CALL,
                {"type": "function_call_output", "call_id": ID, "output": "seven"},
            ],
        },
        "response": {"id": "r", "output": [says("assistant", parts("grinds", kind="output_text"), type="message")]},
    },
}
PAIRS = [
    {"prompt": "the mill", "completion": " grinds"},
    {"prompt": [USER], "completion": [REPLY]},
    {"Question": "the mill", "Answer": "grinds"},
    {"instruction": "the mill", "input": "", "output": "grinds"},
    {"input": "the mill", "output": "grinds"},
    {"prompt": "the mill", "chosen": "grinds"},
    {"prompt": "the mill", "chosen": [USER, REPLY]},
    {"prompt": [USER], "chosen": [REPLY]},
    {"chosen": [USER, REPLY]},
    {"conversations": [{"from": "human", "value": "the mill"}], "chosen": {"from": "gpt", "value": "grinds"}},
    {"input": {"messages": [USER]}, "preferred_output": [REPLY]},
    {"prompt": "the mill", "messages": [USER, REPLY]},
]


def save(name, row):
    """Write a table of two such rows."""
    if name.endswith(".csv"):
        cells = [value if isinstance(value, str) else json.dumps(value) for value in row.values()]
        with Path(name).open("w", newline="") as file:
            csv.writer(file).writerows([list(row), cells, cells])
    elif name.endswith(".jsonl"):
        Path(name).write_text(f"{json.dumps(row)}\n" * 2)
    else:
        Path(name).write_text(json.dumps([row, row]))
    return name


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
@pytest.mark.parametrize("shape", LOGS)
def test_every_shape_of_log_gives_the_same_chat_and_tools(corpus, shape, name):
    found = corpus(save(name, LOGS[shape]))
    assert (found.documents, found.warnings) == ((WITH_TOOLS, WITH_TOOLS), ())


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("shape", LOGS)
def test_a_log_of_one_call_is_one_row(corpus, shape, name):
    assert corpus(name, [LOGS[shape]]).documents == (WITH_TOOLS,)


@pytest.mark.parametrize(
    ("shape", "column"), [("fine-tuning", "messages"), ("pair", "request+response"), ("pair", "messages+response")]
)
def test_a_chosen_chat_keeps_its_tools(corpus, shape, column):
    assert corpus("a.jsonl", [LOGS[shape]], column=column).documents == (WITH_TOOLS,)


def test_parquet_does_not_give_one_tool_the_parameters_of_another(corpus):
    other = [{"type": "function", "function": {"name": "go", "parameters": {"properties": {"n": {"type": "integer"}}}}}]
    rows = [{"messages": [SYSTEM, USER, *LOGGED[2:], REPLY], "tools": TOOLS}, {"messages": [USER], "tools": other}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    assert corpus("a.parquet").documents == (WITH_TOOLS, Conversation([USER], other))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("row", PAIRS, ids=str)
@pytest.mark.parametrize("system", [{}, {"system": "be brief"}])
def test_every_shape_of_fine_tuning_data_gives_the_same_chat(corpus, row, system, name):
    found = corpus(save(name, row | system))
    expected = [USER, REPLY]
    if system:
        expected.insert(0, SYSTEM)
    assert (found.documents[0].messages, found.warnings) == (expected, ())


@pytest.mark.parametrize(
    "output", ['{"from": "a", "to": "b"}', '{"role": "miller", "text": "a"}', '{"choices": ["a"]}', "[1, 2]", 42]
)
def test_an_instruction_has_its_input_and_any_output(corpus, output):
    found = corpus("a.jsonl", [{"id": 1, "instruction": "say", "input": '{"input": 1}', "output": output}])
    assert found.documents[0].messages == [says("user", 'say\n\n{"input": 1}'), says("assistant", str(output))]
    assert found.column == "instruction + input + output (left out: id)"


def test_a_call_to_the_completions_api_is_plain_text(corpus):
    row = {"request": {"prompt": "the mi"}, "response": {"choices": [{"text": "ll grinds"}]}}
    assert corpus("a.jsonl", [row]).documents == ("the mill grinds",)


def test_parts_that_are_not_text_are_counted(corpus):
    image = {"type": "image_url", "image_url": {"url": "a.png"}}
    content = [image, *parts("the", "mill"), {"type": "input_audio", "input_audio": {}}]
    found = corpus("a.jsonl", [{"messages": [says("user", content)]}, {"messages": [says("user", [image]), REPLY]}])
    assert found.documents[0].messages == [says("user", "the\nmill")]
    assert found.warnings == (
        "a.jsonl: Parts of messages that are not text were left out (2 image_url, 1 input_audio).",
    )


@pytest.mark.parametrize(
    "response", [None, {"status_code": 500, "body": {}}, json.dumps({"error": {"message": "busy"}}), [{"delta": "a"}]]
)
def test_a_request_without_a_reply_is_fed_alone_and_reported(corpus, response):
    found = corpus("a.jsonl", [{"request": {"messages": [USER]}, "response": response}])
    assert found.documents == (Conversation([USER]),)
    assert found.warnings == (
        "a.jsonl, row 1: The column response holds no reply that can be read, so the prompt was fed alone.",
    )


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"messages": [USER], "choices": RESPONSE["choices"] * 2}, "only the first was fed"),
        ({"messages": [says("assistant", None, function_call=CALL | {"arguments": '{"to'})]}, "fed as a string"),
        ({"messages": [says("system", json.dumps(TOOLS)), USER], "tools": TOOLS}, "not added again"),
    ],
)
def test_what_is_odd_in_a_log_is_reported(corpus, row, warning):
    [found] = corpus("a.jsonl", [row]).warnings
    assert warning in found


@pytest.mark.parametrize(
    ("row", "fed", "other"),
    [
        ({"text": "one", "content": "two"}, "text", "content"),
        ({"text": "one", "Text": "two"}, "text", "text.1"),
        ({"text": "one", "body": "the old mill grinds the corn"}, "text", "body"),
        ({"text": "one", "body": "磨坊在磨面" * 5}, "text", "body"),
        ({"messages": [USER], "text": "the old mill grinds the corn of the town"}, "messages", "text"),
        ({"prompt": "one", "result": "passed"}, "prompt", "result"),
        ({"document": "doc-0001", "body": "the old mill grinds the corn"}, "document", "body"),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_choice_between_columns_is_the_users(corpus, row, fed, other, name):
    with pytest.raises(RequestError, match=rf"(?s)Both .* and {other} hold text.*recipe\.calibration\.column="):
        corpus(save(name, row))
    chosen = corpus(name, column=fed)
    assert (len(chosen.documents), chosen.warnings, chosen.column) == (2, (), f"{fed} (left out: {other})")


@pytest.mark.parametrize(
    ("row", "fed", "other"),
    [
        ({"messages": [SYSTEM, USER], "system": "two"}, "messages", "system"),
        ({"prompt": "the old mill", "chosen": "grinds corn", "rejected": "three"}, "prompt + chosen", "rejected"),
        ({"text": "the old mill grinds the corn of the town", "content": "A title"}, "text", "content"),
    ],
)
def test_a_little_text_beside_what_is_fed_is_named(corpus, row, fed, other):
    [warning] = corpus(save("a.jsonl", row)).warnings
    assert warning.startswith(f"a.jsonl, rows 1, 2: The column {other} also holds text, but only {fed} was fed.")


def test_several_columns_can_be_named(corpus):
    rows = [{"title": "one", "body": "two", "a+b": "three"}]
    assert corpus("a.jsonl", rows, column="Body+title").documents == ("two\n\none",)
    assert corpus("a.jsonl", rows, column="a+b").documents == ("three",)
    assert corpus("a.csv", "title;body\none;two", column="title, body").documents == ("one\n\ntwo",)
    with pytest.raises(RequestError, match=r"no column title\+end, only title, body"):
        corpus("a.jsonl", rows, column="title+end")


def test_skipped_rows_and_fields_are_reported_and_blank_rows_are_not(corpus):
    rows = [{"id": 1, "text": ""}, {"text": None}, {"id": 3, "text": None}, {"messages": [USER | {"weight": 0}]}]
    found = corpus("a.jsonl", rows)
    assert found.warnings == ("a.jsonl, rows 1, 3: Skipped, because the chosen column holds no text.",)
    assert found.column == "text, messages (left out: id, a message's weight)"


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [{"role": "user"}]}, "neither text nor"),
        ({"messages": ["a"]}, "neither text nor"),
        ({"text": [1, 2]}, "neither text nor"),
        ({"messages": '[ {"role": "us'}, "valid JSON"),
        ({"messages": [USER], "tools": "find"}, "tools are not a list"),
        ({"messages": [USER], "tools": [{"description": "a"}]}, "tools has no name"),
        ({"messages": [says("assistant", None, tool_calls=[{"id": "a"}])]}, "tool calls has no name"),
        ({"text": "cut \ud83d"}, "half of a Unicode character"),
        ({"custom_id": "1", "response": {"body": RESPONSE}}, "needs each request"),
    ],
)
def test_a_row_that_cannot_be_read_is_named(corpus, row, reason):
    with pytest.raises(RequestError, match=f"row 2: .*{reason}"):
        corpus("a.jsonl", [{"text": "fine"}, row])
