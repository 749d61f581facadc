"""Writes chats out in a model's chat template, and finds what the template leaves out."""

import json
import re
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from datetime import datetime
from typing import Any

from hyperquant.core.errors import Problem, RunError, first_line
from hyperquant.text.messages import REASONING_FIELDS, Chat, Conversation
from hyperquant.text.notes import in_rows

# Some chat templates print today's date, which would make tomorrow's run differ.
TEMPLATE_DATE = datetime(2026, 1, 1)
_MARK = "hq0mark"
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)""")


class Template:
    """A tokenizer's chat template as it writes on `date`, for the chats of the source that errors call `name`."""

    def __init__(self, tokenizer: Any, name: str, date: datetime = TEMPLATE_DATE) -> None:
        self._tokenizer = tokenizer
        self._name = name
        self._date = date
        # The templates of some vision models read only a list of parts, so servers hand them one.
        self._takes_parts = False
        self._reply_opening = ""
        for content in (_MARK, [{"type": "text", "text": _MARK}]):
            # If it refuses the user's own chats too, writing those says why.
            with suppress(RunError):
                text = self.write(Conversation([{"role": "user", "content": content}]), open_reply=True)
                if _MARK in text:
                    self._takes_parts = isinstance(content, list)
                    self._reply_opening = text.rpartition(_MARK)[2].strip()
                    break

    def has_written(self, text: str) -> bool:
        """Return whether a text has been through this template already."""
        return bool(self._reply_opening) and self._reply_opening in text

    def as_read(self, chat: Chat) -> Chat:
        """Return a copy of a chat, with each content and all reasoning in the form that this template reads."""
        messages = [dict(message) for message in chat]
        for message in messages:
            if self._takes_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            if "reasoning_content" in message:
                # Each template reads only one of the names.
                message.update(dict.fromkeys(REASONING_FIELDS, message["reasoning_content"]))
        return messages

    def write(self, conversation: Conversation, open_reply: bool = False) -> str:
        """Return a conversation as the server would write it, or raise RunError if the template refuses it."""
        options: dict[str, Any] = {"tokenize": False, "add_generation_prompt": open_reply}
        if conversation.tools:
            options["tools"] = conversation.tools
        try:
            template = self._tokenizer.chat_template
            if isinstance(template, dict):
                template = self._tokenizer.get_chat_template(tools=options.get("tools"))
            # transformers gives a template only plain data, so its clock cannot be replaced from outside.
            if _ASKS_THE_DATE.search(template):
                options["chat_template"] = _ASKS_THE_DATE.sub(self._date_as_asked, template)
            return str(self._tokenizer.apply_chat_template(self.as_read(conversation.messages), **options))
        except Exception as error:  # A template is a program, and may raise anything.
            reason = f"The model's chat template refuses this chat: {first_line(error)}."
            # A chat that is from no row is one of our own.
            if not conversation.row:
                raise RunError(Problem(self._name, reason, "Correct the template, or use plain text.")) from error
            fix = "Use chats that this model can be served with, or plain text."
            raise RunError(Problem(in_rows(self._name, [conversation.row]), reason, fix)) from error

    def ignored(self, conversation: Conversation) -> list[str]:
        """Return the kinds of content, such as "tool calls", that are missing once the conversation is written."""
        marked = deepcopy(conversation)
        pieces = _pieces(marked)
        for number, (_, holder, key) in enumerate(pieces):
            holder[key] += f"{_MARK}{number}x"
        text = self.write(marked)
        missing = [kind for number, (kind, _, _) in enumerate(pieces) if f"{_MARK}{number}x" not in text]
        return list(dict.fromkeys(missing))

    def preamble(self, conversation: Conversation) -> str:
        """Return what is written before the user's first words, or "" if there are none."""
        messages = deepcopy(conversation.messages)
        for message in messages:
            if message["role"] == "user":
                message["content"] = _MARK
                before, found, _ = self.write(replace(conversation, messages=messages)).partition(_MARK)
                if found:
                    return before
                break
        return ""

    def _date_as_asked(self, call: re.Match[str]) -> str:
        return json.dumps(self._date.strftime(call["format"]), ensure_ascii=False)


def _pieces(conversation: Conversation) -> list[tuple[str, dict[str, Any], str]]:
    """Return each string that a template should write, as its kind, the object that holds it, and its key there."""
    pieces = [("tool definitions", tool["function"], "name") for tool in conversation.tools]
    for message in conversation.messages:
        if message["content"] and message["role"] == "tool":
            pieces.append(("tool replies", message, "content"))
        elif message["content"]:
            pieces.append((f"{message['role']} messages", message, "content"))
        pieces += [("tool calls", call["function"], "name") for call in message.get("tool_calls", ())]
    # Templates drop the reasoning of earlier turns on purpose.
    last = conversation.messages[-1]
    if last.get("reasoning_content"):
        pieces.append(("reasoning", last, "reasoning_content"))
    return pieces
