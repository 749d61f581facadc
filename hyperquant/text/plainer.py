"""Rewrites a built-in chat for a model whose template lacks tools or a system role, or that has no template.

Users' own chats are never rewritten, since they stand for what a server sees.
"""

import json

from hyperquant.core.errors import RunError
from hyperquant.text.messages import Conversation
from hyperquant.text.template import Template


def richest_form(chat: Conversation, template: Template) -> Conversation | None:
    """Return the chat with as few changes as let the template write all of it, or None if no form does."""
    for with_tools in (chat, _with_calls_in_words(chat), _with_tools_in_words(chat)):
        for form in (with_tools, _without_system_role(with_tools)):
            try:
                if not template.ignored(form):
                    return form
            except RunError:
                continue
    return None


def as_plain_text(chat: Conversation) -> str:
    """Return the chat as a transcript, in which each turn starts with its role."""
    turns = []
    for message in _with_tools_in_words(chat).messages:
        turns.append(f"{message['role'].capitalize()}: {message['content']}")
    return "\n\n".join(turns)


def _with_calls_in_words(chat: Conversation) -> Conversation:
    """Each tool call becomes JSON in the assistant's own words."""
    messages = []
    for message in chat.messages:
        if "tool_calls" in message:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
            message = {"role": "assistant", "content": "\n".join(calls)}
        messages.append(message)
    return Conversation(messages, chat.tools)


def _with_tools_in_words(chat: Conversation) -> Conversation:
    """Besides the calls, the tools become JSON in the system prompt, and their replies the user's words."""
    if not chat.tools:
        return chat
    instructions = []
    turns = []
    for message in _with_calls_in_words(chat).messages:
        if message["role"] == "system":
            instructions.append(message["content"])
        elif message["role"] == "tool":
            turns.append({"role": "user", "content": message["content"]})
        else:
            turns.append(message)
    instructions.append("You can call these functions:")
    for tool in chat.tools:
        instructions.append(json.dumps(tool["function"], ensure_ascii=False))
    return Conversation([{"role": "system", "content": "\n".join(instructions)}, *turns])


def _without_system_role(chat: Conversation) -> Conversation:
    """The system prompt becomes the start of the user's first message."""
    if chat.messages[0]["role"] != "system":
        return chat
    system, user, *rest = chat.messages
    first = {"role": "user", "content": f"{system['content']}\n\n{user['content']}"}
    return Conversation([first, *rest], chat.tools)
