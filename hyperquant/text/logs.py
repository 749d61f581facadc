"""Finds the request and the reply in a logged API call."""

from typing import Any

from hyperquant.text.columns import CHATS, by_plain_name
from hyperquant.text.messages import Chat, decoded, is_reply, read_messages
from hyperquant.text.notes import Notes

_REQUEST_COLUMNS = ("request", "body", "request_body", "params", "input")


def open_request(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a row's fields, with a request that it holds as an object replaced by that request's own fields."""
    if not fields.keys().isdisjoint((*CHATS, "prompt")):
        return fields
    for name in _REQUEST_COLUMNS:
        request = decoded(fields.get(name))
        if not isinstance(request, dict):
            continue
        inner = open_request(by_plain_name(request.items()))
        # An instruction's `input` may be any JSON at all.
        has_prompt = name != "input" and ("prompt" in inner or "input" in inner)
        if has_prompt or not inner.keys().isdisjoint(CHATS):
            outer = [(key, value) for key, value in fields.items() if key != name]
            return by_plain_name([*inner.items(), *outer])
    return fields


def is_response(value: Any) -> bool:
    """Return whether a value is the body of an API's response, or a batch's wrapping of one."""
    if not isinstance(value, dict):
        return False
    if is_reply(value) or is_reply(value.get("message")) or is_response(decoded(value.get("body"))):
        return True
    has_failed = "status_code" in value or (list(value) == ["error"] and isinstance(value["error"], dict))
    return has_failed or _has_choices(value) or (isinstance(value.get("output"), list) and "id" in value)


def is_completion(value: Any) -> bool:
    """Return whether a value is a response from /v1/completions, which is answered without a chat template."""
    if not isinstance(value, dict):
        return False
    if _has_choices(value):
        return isinstance(value["choices"][0].get("text"), str)
    return is_completion(decoded(value.get("body")))


def read_response(response: Any, notes: Notes) -> Chat | str:
    """Return the messages in a response, or the bare text of a completion. A failed call has no messages."""
    if not is_response(response):
        return []
    if is_reply(response):
        # Anthropic's response is a message among its id, usage and the like.
        if response.get("type") == "message":
            response = {"role": response.get("role"), "content": response.get("content")}
        return read_messages([response], notes)
    if _has_choices(response):
        first, *others = response["choices"]
        if others:
            notes.warn("The response has several choices, and only the first was fed.")
        if isinstance(first.get("text"), str):
            return str(first["text"])
        return read_response(first.get("message"), notes)
    if isinstance(response.get("output"), list):
        return read_messages(response["output"], notes)
    return read_response(decoded(response.get("body")) or response.get("message"), notes)


def _has_choices(response: dict[str, Any]) -> bool:
    choices = response.get("choices")
    if not isinstance(choices, list) or not choices or not isinstance(choices[0], dict):
        return False
    return not choices[0].keys().isdisjoint(("message", "text", "delta"))
