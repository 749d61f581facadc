"""Makes a document, which is a text or a chat, of each row of a table."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from hyperquant.config.plain_yaml import MAX_VALUES
from hyperquant.text import columns, logs
from hyperquant.text.columns import Columns, by_plain_name
from hyperquant.text.messages import (
    Chat,
    Conversation,
    decoded,
    is_chat,
    is_reply,
    link_tool_calls,
    read_messages,
    read_tools,
    text_of,
)
from hyperquant.text.notes import Notes, column_names

Document = str | Conversation
Fields = dict[str, Any]

_FEWEST_WORDS_OF_PROSE = 5
# For scripts that put no spaces between words.
_FEWEST_CHARACTERS_OF_PROSE = 20
_START_OF_JSON = re.compile(r"[\s\[]*\{")
_CHOOSE = "Choose one with {}=NAME, or several with NAME+NAME."
_SURROGATE = re.compile("[\ud800-\udfff]")


def documents(table: Iterable[Any], column: str | None, notes: Notes) -> Iterator[tuple[int, Document]]:
    """Yield each row's number and its text or chat, if it has one, from `column` or from columns of usual names.

    What is left out goes into `notes`. A row that cannot be read raises RequestError.
    """
    for number, row in enumerate(table, start=1):
        notes.row = number
        if isinstance(row, dict) and len(row) > MAX_VALUES:
            message = f"It has {len(row):,} columns, over the limit of {MAX_VALUES:,}."
            raise notes.refusal(message, "Save only the columns that hold the text.")
        if _is_empty(row):
            continue
        document = _read_row(row, column, notes)
        if any(map(_SURROGATE.search, _strings(document))):
            raise notes.refusal("It holds half of a Unicode character, as text does that was cut inside an emoji.")
        if document:
            yield number, document
        else:
            notes.warn("Skipped, because the chosen column holds no text.")


def _read_row(row: Any, column: str | None, notes: Notes) -> Document:
    if isinstance(row, list) and not all(isinstance(item, dict) for item in row):
        # pandas' orient="values" writes no names.
        row = {f"column{number}": value for number, value in enumerate(row, start=1)}
    if not isinstance(row, dict):
        # A bare text or chat reads as a row of one column.
        return _read_columns({"text": row}, Columns(main="text"), notes)
    fields = by_plain_name(row.items())
    if column:
        return _read_named(fields, column, notes)

    fields = logs.open_request(fields)
    chosen = columns.usual_columns(fields)
    if chosen is None and len(fields) == 1:
        return _read_named(fields, next(iter(fields)), notes)
    if chosen is None:
        message = f"It has no column of a usual name, such as text, only {column_names(fields)}."
        if logs.is_response(decoded(fields.get("response"))):
            message += " A batch's output needs each request beside its response, under `request`."
        raise notes.refusal(message, _CHOOSE.format(notes.column_key))

    chosen = _without_idle_columns(chosen, fields, notes)
    document = _read_columns(fields, chosen, notes)
    notes.characters_fed += sum(map(len, _strings(document)))
    fed = " ".join(" ".join(_strings(document)).split())
    for name in _record(fields, chosen.names(), notes):
        if _is_other_text(name, fields[name], fed):
            advice = f"To choose, set {notes.column_key}=NAME, or NAME+NAME for several."
            notes.warn(f"The column {name} also holds text, but only {' + '.join(chosen.names())} was fed. {advice}")
            if name not in columns.REJECTED:
                notes.rivals[name] += sum(map(len, _strings(fields[name])))
    return document


def _read_named(fields: Fields, column: str, notes: Notes) -> Document:
    """Read the columns that the recipe names. A chat keeps its tools, which are part of its prompt."""
    names = columns.named_columns(column, fields)
    if names is None:
        fields = logs.open_request(fields)
        names = columns.named_columns(column, fields)
    if names is None:
        message = f"It has no column {column}, only {column_names(fields)}."
        raise notes.refusal(message, _CHOOSE.format(notes.column_key))

    named = {name: fields[name] for name in names}
    first = fields[names[0]]
    holds_a_row = len(names) == 1 and isinstance(first, dict) and not _is_empty(first)
    if holds_a_row or logs.open_request(named) != named:
        notes.leave_out(*(name for name in fields if name not in named))
        return _read_row(first if holds_a_row else named, None, notes)

    chosen = columns.usual_columns(names)
    if len(names) == 1:
        chosen = Columns(main=names[0])
    if chosen is None or set(chosen.names()) != set(names):
        _record(fields, names, notes)
        return _joined(named, notes)
    if is_chat(decoded(fields[chosen.main])):
        for name in columns.TOOLS:
            if chosen.tools is None and not _is_empty(fields.get(name)):
                chosen = replace(chosen, tools=name)
    _record(fields, chosen.names(), notes)
    return _read_columns(fields, chosen, notes)


def _without_idle_columns(chosen: Columns, fields: Fields, notes: Notes) -> Columns:
    """Drop the columns that have no place in the sample, as when a chat has a system prompt or a last reply already."""
    # These names mean a reply only in the log of an API.
    if chosen.reply in ("choices", "result") and not logs.is_response(_response(fields, chosen.reply)):
        chosen = replace(chosen, reply=None)
    chat = decoded(fields[chosen.main])
    if not is_chat(chat):
        return chosen
    # The chat is read again later, and what it leaves out must be counted only then.
    roles = [message["role"] for message in read_messages(chat, Notes(notes.name, notes.column_key, notes.row))]
    if roles[:1] == ["system"] and chosen.system != "instructions":
        chosen = replace(chosen, system=None)
    if roles[-1:] == ["assistant"] and chosen.main in columns.CHATS:
        chosen = replace(chosen, reply=None)
    return replace(chosen, context=None)


def _record(fields: Fields, used: list[str], notes: Notes) -> list[str]:
    """Note which columns are used, and return the others that hold something."""
    notes.choose(used)
    unused = [name for name, value in fields.items() if name not in used and not _is_empty(value)]
    notes.leave_out(*unused)
    return unused


def _read_columns(fields: Fields, chosen: Columns, notes: Notes) -> Document:
    """Return the document that the chosen columns make, or "" if they are empty."""
    main = _text_or_chat(chosen.main, fields[chosen.main], notes)
    system = _tidy(text_of(_cell(fields, chosen.system), notes))
    tools = read_tools(_cell(fields, chosen.tools), notes)
    reply = _reply(fields, chosen.reply, notes)

    plain_text = None
    if isinstance(main, str):
        prompt = _join([main, text_of(_cell(fields, chosen.context), notes)])
        if isinstance(reply, str) and logs.is_completion(_response(fields, chosen.reply)):
            return _tidy(prompt + reply)
        is_request = chosen.main == "input" and "model" in fields
        if not (chosen.reply or system or tools or is_request):
            return _tidy(prompt)
        if isinstance(reply, str) and not tools:
            plain_text = _tidy(_join([system, _continued(prompt, reply)]))
            if not prompt.strip():
                return plain_text
        main = _turn("user", prompt)
    if isinstance(reply, str):
        reply = _turn("assistant", reply)
    # Preference data often repeats the prompt at the start of the chosen chat.
    if _repeats(reply, main):
        main = []

    messages = main + reply
    if not any(_strings([message["content"], message.get("tool_calls")]) for message in messages):
        return ""
    if messages[0] != {"role": "system", "content": system}:
        messages = _turn("system", system) + messages
    if _lists_tools(messages[0], tools):
        notes.warn("The system prompt defines the tools already, so they were not added again.")
        tools = []
    link_tool_calls(messages)
    return Conversation(messages, tools, plain_text, notes.row)


def _text_or_chat(name: str, value: Any, notes: Notes) -> str | Chat:
    if _is_empty(value):
        return ""
    if isinstance(value, str):
        # A CSV file holds a chat as JSON text.
        if name in columns.CHATS and decoded(value) == []:
            return ""
        if name not in columns.TEXTS and is_chat(decoded(value)):
            return read_messages(decoded(value), notes)
        if name in columns.CHATS and _START_OF_JSON.match(value):
            raise notes.refusal(f"Its {name} are not a list of messages in valid JSON.")
        return value
    return read_messages(value, notes)


def _reply(fields: Fields, name: str | None, notes: Notes) -> str | Chat:
    """Return the reply as a string or as messages. Without one, as after a failed call, the prompt is fed alone."""
    if name is None:
        return ""
    value = _response(fields, name)
    reply: str | Chat = ""
    if logs.is_response(value):
        reply = logs.read_response(value, notes)
    elif isinstance(value, list) and any(map(_is_from_the_model, value)):
        reply = read_messages(value, notes)
    elif isinstance(fields[name], str):
        reply = fields[name]
    elif name in ("answer", "output", "target", "completion") and value is not None:
        reply = text_of(_cell(fields, name), notes)
    if _is_empty(reply):
        notes.warn(f"The column {name} holds no reply that can be read, so the prompt was fed alone.")
        return ""
    return reply


def _is_from_the_model(item: Any) -> bool:
    return is_reply(item) or (isinstance(item, dict) and item.get("type") == "function_call")


def _response(fields: Fields, name: str | None) -> Any:
    value = decoded(_cell(fields, name))
    if name == "choices":
        return {"choices": value}
    return value


def _joined(named: Fields, notes: Notes) -> Document:
    """Return columns of no usual shape as one text, or as one chat if each of them holds messages."""
    texts = []
    messages = []
    for name, value in named.items():
        part = _text_or_chat(name, value, notes)
        if isinstance(part, str):
            texts.append(_tidy(part))
        else:
            messages += part
    if not messages:
        return _join(texts)
    if any(texts):
        raise notes.refusal("Some of the named columns hold text and others hold messages.")
    link_tool_calls(messages)
    return Conversation(messages, row=notes.row)


def _repeats(reply: Chat, prompt: Chat) -> bool:
    starts = range(len(reply) - len(prompt))
    return any(_strings(reply[start : start + len(prompt)]) == _strings(prompt) for start in starts)


def _lists_tools(message: dict[str, Any], tools: list[dict[str, Any]]) -> bool:
    """Tell whether a system prompt has every tool's definition written out in it."""
    if not tools or message["role"] != "system":
        return False
    prompt = message["content"].replace("'", '"')
    return all(f'"name": "{tool["function"]["name"]}"' in prompt for tool in tools)


def _is_other_text(name: str, value: Any, fed: str) -> bool:
    """Tell whether an unused column could have been the text, and is not just a copy of a piece of what is fed."""
    has_usual_name = name.split(".")[0] in columns.USUAL and name not in ("body", "user")
    for text in _strings(value):
        words = text.split()
        is_prose = len(words) >= _FEWEST_WORDS_OF_PROSE
        is_prose = is_prose or (not text.isascii() and len(text) >= _FEWEST_CHARACTERS_OF_PROSE)
        if (has_usual_name or is_prose) and " ".join(words) not in fed:
            return True
    return False


def _strings(value: Any) -> list[str]:
    """Return every string in a value that is not blank, at any depth, without its padding."""
    if isinstance(value, Conversation):
        value = [value.messages, value.tools]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return list(chain.from_iterable(map(_strings, value)))
    return [value.strip()] if isinstance(value, str) and value.strip() else []


def _is_empty(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_empty, value.values()))
    if isinstance(value, list):
        return all(map(_is_empty, value))
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def _cell(fields: Fields, name: str | None) -> Any:
    if name is None or _is_empty(fields[name]):
        return None
    return fields[name]


def _turn(role: str, text: str) -> Chat:
    if not text.strip():
        return []
    return [{"role": role, "content": _tidy(text)}]


def _join(texts: list[str]) -> str:
    return "\n\n".join(filter(str.strip, texts))


def _continued(prompt: str, reply: str) -> str:
    """Return a prompt and its reply as one text, on separate lines unless either brings its own space."""
    if prompt[-1:].isspace() or reply[:1].isspace():
        return prompt + reply
    return f"{prompt}\n{reply}"


def _tidy(text: str) -> str:
    """Return a text without the white space around it, except for the indentation of a first line of code."""
    text = text.replace("\r\n", "\n").rstrip()
    body = text.lstrip()
    indentation = text[: len(text) - len(body)].rpartition("\n")[2]
    is_code = "\t" in indentation or indentation.startswith("    ") or (indentation.startswith("  ") and "\n" in body)
    if is_code:
        return indentation + body
    return body
