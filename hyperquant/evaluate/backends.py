"""lm-eval's models, made to check and record the token ids that they are fed, and to leave out a model's thoughts."""

import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from hyperquant.config.schema import Evaluation
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RunError
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.serve.server import api_key
from hyperquant.text.messages import Chat
from hyperquant.text.template import Template
from hyperquant.text.thoughts import after_thoughts, starts_thinking, thought_marks
from hyperquant.text.tokens import opening_tokens

_REQUESTS_AT_ONCE = 16
_SECONDS_FOR_A_REQUEST = 3600
_MOST_STOP_STRINGS = 4
"""The limit of OpenAI's API, which vLLM keeps."""


class Backend:
    """A mixin for lm-eval's models that records each prompt, to show that two models were fed the same.

    It lets a model which thinks first finish, and gives the task only the answer that follows.
    """

    tokenizer: Any
    add_bos_token: bool | None
    max_length: int
    max_gen_toks: int
    tok_encode: Callable[..., Any]
    _seen: set[bytes]

    def start_task(self, options: Evaluation) -> None:
        """Forgets the prompts of the task before, and takes the options of the next."""
        self._seen = set()

    def fed_digest(self) -> str:
        """Returns a digest of this task's prompts, whatever their order was."""
        return hashlib.sha256(b"".join(sorted(self._seen))).hexdigest()

    def _record_tokens(self, rows: Iterable[list[int]]) -> None:
        for row in rows:
            if row[:2] == [self.tokenizer.bos_token_id] * 2:
                fix = "Remove the BOS token from the task's text, or set recipe.evaluation.chat_template."
                raise RunError(Problem("recipe.evaluation.tasks", "A prompt starts with two BOS tokens.", fix))
            self._seen.add(hashlib.sha256(str(row).encode()).digest())

    @cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer, "recipe.evaluation.tasks")

    def apply_chat_template(self, chat_history: Chat, *args: Any, **kwargs: Any) -> Any:
        """Writes a chat as lm-eval does, whose contents are strings even for a template that reads only parts."""
        return super().apply_chat_template(self._template.as_read(chat_history), *args, **kwargs)  # type: ignore[misc]

    def loglikelihood_rolling(self, *args: Any, **kwargs: Any) -> Any:
        """Scores whole texts as lm-eval does, without the tokenizer's BOS token, since lm-eval adds one here."""
        usual = self.add_bos_token
        self.add_bos_token = False
        try:
            return super().loglikelihood_rolling(*args, **kwargs)  # type: ignore[misc]
        finally:
            self.add_bos_token = usual

    @cached_property
    def hidden_marks(self) -> list[str]:
        """All special tokens, if thoughts are marked by any. They must then be decoded, and be removed afterwards."""
        special = [str(token) for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        all_marks = "\n".join([*thought_marks(), *thought_marks().values()])
        return special if any(token in all_marks for token in special) else []

    def generate_until(self, requests: list[Any], *args: Any, **kwargs: Any) -> list[str]:
        """Answers as lm-eval does. A task's limits would cut thoughts short, so a model that thinks is asked again."""
        generate = partial(super().generate_until, **kwargs)  # type: ignore[misc]
        answers = list(generate(requests, *args))
        thinking = [at for at, request in enumerate(requests) if starts_thinking(request.args[0], answers[at])]
        if thinking:
            # Which prompts are asked again differs between two models, and says nothing of what they were fed.
            fed = set(self._seen)
            longest = max(len(self.tok_encode(requests[at].args[0])) for at in thinking)
            again = generate([self._with_room_to_think(requests[at], longest) for at in thinking])
            self._seen = fed
            for at, answer in zip(thinking, again, strict=True):
                answers[at] = after_thoughts(answer) or ""
        return [self._as_scored(answer, request.args[1]) for answer, request in zip(answers, requests, strict=True)]

    def _with_room_to_think(self, request: Any, longest_prompt: int) -> Any:
        prompt, settings = request.args
        settings = normalize_gen_kwargs(settings, self.max_gen_toks)
        for_the_answer = settings["max_gen_toks"]
        room = min(for_the_answer + read_conf("thoughts")["most_tokens"], self.max_length - longest_prompt - 1)
        return replace(request, arguments=(prompt, settings | {"until": [], "max_gen_toks": max(room, for_the_answer)}))

    def _as_scored(self, answer: str, settings: dict[str, Any]) -> str:
        if self.hidden_marks:
            answer = re.sub("|".join(map(re.escape, self.hidden_marks)), "", answer)
        return str(postprocess_generated_text(answer, settings.get("until"), think_end_token=None))


class InProcess(Backend, HFLM):  # type: ignore[misc]
    """A transformers model that runs in this process."""

    def start_task(self, options: Evaluation) -> None:
        super().start_task(options)
        self.batch_size_per_gpu = options.batch_size or 1

    def tok_decode(self, tokens: Any, skip_special_tokens: bool = True) -> Any:
        return super().tok_decode(tokens, skip_special_tokens and not self.hidden_marks)

    def _model_call(self, inps: Any, *args: Any, **kwargs: Any) -> Any:
        # A row of one token is padded with zeros, which may be the BOS token's id.
        self._record_tokens(numpy.trim_zeros(row, "b") or [0] for row in inps.tolist())
        return super()._model_call(inps, *args, **kwargs)

    def _model_generate(self, context: Any, *args: Any, **kwargs: Any) -> Any:
        masks = kwargs["attention_mask"].bool()
        self._record_tokens(row[mask].tolist() for row, mask in zip(context, masks, strict=True))
        return super()._model_generate(context, *args, **kwargs)


class Served(Backend, LocalCompletionsAPI):  # type: ignore[misc]
    """A model behind a server. It is sent token ids, so the server's own tokenizer and template play no part."""

    def __init__(self, url: str, name: str, context: int, source: Checkpoint, trust: bool) -> None:
        super().__init__(
            base_url=f"{url}/completions",
            model=name,
            tokenizer=str(source.path(".")),
            tokenizer_backend="huggingface",
            trust_remote_code=trust,
            max_length=context,
            num_concurrent=_REQUESTS_AT_ONCE,
            timeout=_SECONDS_FOR_A_REQUEST,
        )
        self.max_gen_toks = self._max_gen_toks

    @property
    def api_key(self) -> str:
        """Takes the place of lm-eval's, which is OPENAI_API_KEY."""
        return api_key()

    def start_task(self, options: Evaluation) -> None:
        super().start_task(options)
        self.add_bos_token = bool(opening_tokens(self.tokenizer)) and not options.chat_template

    def _create_payload(self, messages: Any, *args: Any, **kwargs: Any) -> Any:
        self._record_tokens(list(row) for row in messages)
        payload = super()._create_payload(messages, *args, **kwargs)
        if "stop" in payload:
            # The answer is cut at the others afterwards.
            payload["stop"] = payload["stop"][:_MOST_STOP_STRINGS]
            if self.hidden_marks:
                payload["skip_special_tokens"] = False
        return payload
