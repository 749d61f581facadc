"""The prompts that both models answer: the built-in ones in conf/answers.yaml, or those in a file of the user's."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from hyperquant.config.schema import Evaluation, TextChoice
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError
from hyperquant.text.general import richest_form
from hyperquant.text.messages import Conversation, decoded
from hyperquant.text.notes import in_rows
from hyperquant.text.sources import TextSource, read_corpus
from hyperquant.text.template import Template
from hyperquant.text.tokens import Sample, written_tokens

KEY = "recipe.evaluation.answers"
_MOST_PROMPTS = 256
_LONGEST_LINE = 100_000


@dataclass(frozen=True)
class Prompt:
    """A prompt as a server feeds it, and the form that its answer must have."""

    words: str
    """The last turn before the answer."""
    tokens: Sample
    wants_json: bool = False
    tools: dict[str, list[str]] = field(default_factory=dict)
    """If the answer must be a call, the required parameters of each tool on offer."""


def read_prompts(options: Evaluation, tokenizer: Any) -> tuple[list[Prompt], tuple[str, ...]]:
    """Returns the prompts that the options name, in the model's chat template, and the warnings about their file."""
    if not tokenizer.chat_template:
        message = "The model has no chat template, and a model that only continues text need not end its answers."
        raise RequestError(Problem(KEY, message, "Set it to false, and go by fidelity or tasks."))
    template = Template(tokenizer, KEY)
    most = options.limit or _MOST_PROMPTS
    if not isinstance(options.answers, str):
        prompts = [_prompt(chat, richest_form(chat, template) or chat, template, tokenizer) for chat in _built_in()]
        # Every kind keeps its share under a limit.
        count = min(most, len(prompts))
        return [prompts[number * len(prompts) // count] for number in range(count)], ()

    choice = TextChoice(samples=most, seq_len=_LONGEST_LINE)
    corpus = read_corpus(TextSource("evaluation", options.answers, choice, own_key=KEY))
    documents = corpus.documents
    if corpus.is_running_text:
        documents = tuple(str(documents[0]).splitlines()[:most])
    chats = [_asked(it) if isinstance(it, str) else it for it in documents]
    return [_prompt(chat, chat, template, tokenizer) for chat in chats], corpus.warnings


def _prompt(chat: Conversation, as_fed: Conversation, template: Template, tokenizer: Any) -> Prompt:
    """A reply that ends the chat is not fed. It only shows whether the answer must be JSON, or a call."""
    reply = chat.messages[-1] if chat.messages[-1]["role"] == "assistant" else {}
    messages = as_fed.messages[:-1] if reply else as_fed.messages
    if not messages:
        raise RequestError(Problem(in_rows(KEY, [chat.row]), "It holds a reply and no prompt.", "Leave that row out."))
    tokens = written_tokens(template.write(replace(as_fed, messages=messages), open_reply=True), tokenizer)
    tools = {}
    if "tool_calls" in reply:
        for tool in chat.tools:
            tools[tool["function"]["name"]] = list((tool["function"].get("parameters") or {}).get("required", ()))
    wants_json = isinstance(decoded(reply.get("content")), dict | list)
    return Prompt(chat.messages[-2 if reply else -1]["content"], tokens, wants_json, tools)


def _asked(words: str, *replies: dict[str, Any]) -> Conversation:
    return Conversation([{"role": "user", "content": words}, *replies])


def _built_in() -> Iterator[Conversation]:
    written = read_conf("answers")
    yield from map(_asked, written["words"])
    for words in written["json"]:
        yield _asked(words, {"role": "assistant", "content": "{}"})
    for name, tool in written["tools"].items():
        properties = {parameter: {"type": "string"} for parameter in tool["parameters"]}
        parameters = {"type": "object", "properties": properties, "required": tool["parameters"]}
        function = {"name": name, "description": tool["description"], "parameters": parameters}
        call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {}}}
        for words in tool["prompts"]:
            chat = _asked(words, {"role": "assistant", "content": "", "tool_calls": [call]})
            yield replace(chat, tools=[{"type": "function", "function": function}])
