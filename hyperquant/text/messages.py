"""Brings messages and tools into the one form that servers hand to a chat template.

That is OpenAI's form, with each content as one string and the arguments of each tool call as an object.
"""

import ast
import json
from dataclasses import dataclass, field
from typing import Any

from hyperquant.text.columns import by_plain_name, plain_name
from hyperquant.text.notes import Notes

Message = dict[str, Any]
Chat = list[Message]

_NOT_A_CHAT = "It holds neither text nor a list of messages with a role and content."
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "developer": "system",
    "function": "tool",
    "observation": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_CONTENT_FIELDS = ("content", "value", "parts", "text")
_READ_FIELDS = (
    *("role", "from", "name", "refusal", "tool_calls", "function_call", "tool_call_id", "type"),
    *_CONTENT_FIELDS,
    *REASONING_FIELDS,
)


@dataclass(frozen=True)
class Conversation:
    """A chat and the tools on offer in it, from row number `row` of its source."""

    messages: Chat
    tools: list[dict[str, Any]] = field(default_factory=list)
    plain_text: str | None = None
    """For a prompt and a reply that came as bare strings: both as one text, for use without a template."""
    row: int = field(default=0, compare=False)


def decoded(value: Any) -> Any:
    """Return the list or object that a string spells in JSON or, as pandas writes CSV, in Python; or else `value`."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        if not value.lstrip().startswith(("[{'", "{'")):
            return value
    try:
        # The round trip refuses what JSON cannot hold, such as a set.
        return json.loads(json.dumps(ast.literal_eval(value.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def is_message(value: Any) -> bool:
    """Return whether a value is an object with a role and something said."""
    if not isinstance(value, dict):
        return False
    names = set(map(plain_name, value))
    says_something = not names.isdisjoint((*_CONTENT_FIELDS, "tool_calls", "function_call"))
    return says_something and not names.isdisjoint(("role", "from"))


def is_reply(value: Any) -> bool:
    """Return whether a value is a message from the assistant."""
    if not is_message(value):
        return False
    fields = by_plain_name(value.items())
    role = plain_name(fields.get("role") or fields.get("from"))
    return _ROLES.get(role, role) in ("assistant", "function_call")


def is_chat(value: Any) -> bool:
    """Return whether a value is a list with messages in it."""
    return isinstance(value, list) and any(map(is_message, value))


def read_messages(items: Any, notes: Notes) -> Chat:
    """Return a chat, given OpenAI's, Anthropic's or ShareGPT's messages, or the items of the Responses API."""
    if not isinstance(items, list):
        raise notes.refusal(_NOT_A_CHAT)
    chat: Chat = []
    for item in items:
        if not isinstance(item, dict):
            raise notes.refusal(_NOT_A_CHAT)
        fields = by_plain_name(item.items())
        role = fields.get("role") or fields.get("from")
        if isinstance(role, str):
            _add_message(chat, plain_name(role), fields, notes)
        else:
            _add_item(chat, fields, notes)
    return chat


def read_tools(value: Any, notes: Notes) -> list[dict[str, Any]]:
    """Return tools as {"type": "function", "function": ...}, given those, bare functions or Anthropic's tools."""
    tools = []
    for tool in _objects(value, "tools", notes):
        if isinstance(tool.get("function"), dict):
            function = dict(tool["function"])
        else:
            function = dict(tool)
            # A built-in tool, such as web_search, has only a type.
            function.setdefault("name", function.pop("type", None))
        if not isinstance(function.get("name"), str):
            raise notes.refusal("One of its tools has no name.")
        if "input_schema" in function:
            function["parameters"] = function.pop("input_schema")
        if "parameters" in function:
            function["parameters"] = decoded(function["parameters"])
        tools.append({"type": "function", "function": function})
    return tools


def text_of(content: Any, notes: Notes) -> str:
    """Return a content as one string. Text parts go on separate lines, as in vLLM, and other parts are counted."""
    if content is None:
        return ""
    if isinstance(content, str):
        return content
    if _is_part(content):
        content = [content]
    # Data sets keep a tool's result as the JSON value that it was.
    if not isinstance(content, list) or not all(isinstance(part, str) or _is_part(part) for part in content):
        return json.dumps(content, ensure_ascii=False, default=str)
    texts = []
    for part in content:
        if isinstance(part, str):
            texts.append(part)
        elif part.get("type", "text") in _TEXT_PARTS:
            texts.append(str(part.get("text") or part.get("refusal") or ""))
        else:
            notes.parts_left_out[part["type"]] += 1
    return "\n".join(texts)


def link_tool_calls(chat: Chat) -> None:
    """Give an id to each tool call and tool reply that has none, as in older logs. Some templates need them."""
    unanswered: list[str] = []
    count = 0
    for message in chat:
        if message.get("tool_calls"):
            unanswered = []
        for call in message.get("tool_calls", ()):
            count += 1
            # Mistral's templates insist on nine letters and digits.
            call["id"] = call["id"] or f"call{count:05}"
            unanswered.append(call["id"])
        if message["role"] == "tool" and "tool_call_id" not in message and unanswered:
            message["tool_call_id"] = unanswered.pop(0)


def _add_message(chat: Chat, role: str, fields: dict[str, Any], notes: Notes) -> None:
    content = next((fields[name] for name in _CONTENT_FIELDS if fields.get(name) is not None), None)
    if role == "function_call":
        calls = [_tool_call(call, notes) for call in _objects(content, "tool calls", notes)]
        chat.append({"role": "assistant", "content": "", "tool_calls": calls})
        return

    message: Message = {"role": _ROLES.get(role, role), "content": ""}
    for name, value in fields.items():
        if value in (None, "", [], {}):
            continue
        if name in ("name", "tool_call_id"):
            message[name] = str(value)
        elif name in REASONING_FIELDS:
            message["reasoning_content"] = text_of(value, notes)
        elif name in ("tool_calls", "function_call"):
            for call in _objects(value, "tool calls", notes):
                message.setdefault("tool_calls", []).append(_tool_call(call, notes))
        elif name not in _READ_FIELDS:
            notes.leave_out(f"a message's {name}")
    if content is None and len(message) == 2 and fields.keys().isdisjoint((*_CONTENT_FIELDS, "refusal")):
        raise notes.refusal(_NOT_A_CHAT)

    length_before = len(chat)
    if isinstance(content, list):
        content = _take_blocks(content, message, chat, notes)
    message["content"] = text_of(content, notes) or text_of(fields.get("refusal"), notes)
    held_only_tool_replies = len(chat) > length_before and not message["content"]
    if held_only_tool_replies:
        return
    # An assistant's message completes the turn that its reasoning has opened.
    last = chat[-1] if chat else {}
    is_open = "reasoning_content" in last and not last["content"] and "tool_calls" not in last
    if is_open and message["role"] == "assistant":
        last.update(message)
    else:
        chat.append(message)


def _take_blocks(parts: list[Any], message: Message, chat: Chat, notes: Notes) -> list[Any]:
    """Move Anthropic's tool calls and thinking to `message` and its tool replies to `chat`, and return the rest."""
    rest = []
    for part in parts:
        kind = part.get("type") if _is_part(part) else None
        if kind == "tool_use":
            message.setdefault("tool_calls", []).append(_tool_call(part, notes))
        elif kind == "tool_result":
            chat.append(_tool_reply(part.get("content"), part.get("tool_use_id"), notes))
        elif kind == "thinking":
            message["reasoning_content"] = message.get("reasoning_content", "") + text_of(part.get("thinking"), notes)
        else:
            rest.append(part)
    return rest


def _add_item(chat: Chat, item: dict[str, Any], notes: Notes) -> None:
    """Add an item of the Responses API that is not a message."""
    kind = item.get("type")
    if not isinstance(kind, str) or kind in _TEXT_PARTS:
        raise notes.refusal(_NOT_A_CHAT)
    if kind == "function_call":
        if not chat or chat[-1]["role"] != "assistant":
            chat.append({"role": "assistant", "content": ""})
        chat[-1].setdefault("tool_calls", []).append(_tool_call(item, notes))
    elif kind == "function_call_output":
        chat.append(_tool_reply(item.get("output"), item.get("call_id"), notes))
    elif kind == "reasoning" and (item.get("content") or item.get("summary")):
        reasoning = text_of(item.get("content") or item["summary"], notes)
        chat.append({"role": "assistant", "content": "", "reasoning_content": reasoning})
    else:
        notes.parts_left_out[kind] += 1


def _tool_call(call: dict[str, Any], notes: Notes) -> dict[str, Any]:
    function = call.get("function") or call.get("custom") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise notes.refusal("One of its tool calls has no name.")
    arguments = decoded(function.get("arguments") or function.get("input") or function.get("args") or {})
    if isinstance(arguments, str):
        notes.warn("The arguments of a tool call are not JSON, so they were fed as a string.")
    call_id = call.get("call_id") or call.get("id")
    return {"id": call_id, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tool_reply(content: Any, call_id: Any, notes: Notes) -> Message:
    reply = {"role": "tool", "content": text_of(content, notes)}
    if call_id:
        reply["tool_call_id"] = str(call_id)
    return reply


def _is_part(value: Any) -> bool:
    """Tell a part of a content, which is text or keeps its data under a telling key, from any other JSON object."""
    if not isinstance(value, dict):
        return False
    kind = value.get("type")
    if not isinstance(kind, str):
        return list(value) == ["text"]
    if kind in _TEXT_PARTS:
        return "text" in value or "refusal" in value
    if kind in value or "source" in value:
        return True
    return any(word in kind for word in ("image", "audio", "video", "file", "tool", "thinking"))


def _objects(value: Any, what: str, notes: Notes) -> list[dict[str, Any]]:
    """Return a list of objects, given that, one object, or either as JSON text."""
    value = decoded(value)
    if not value:
        return []
    if not isinstance(value, list):
        value = [value]
    objects = list(map(decoded, value))
    if not all(isinstance(item, dict) for item in objects):
        raise notes.refusal(f"Its {what} are not a list of JSON objects.")
    return objects
