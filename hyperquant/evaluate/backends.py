"""lm-eval's models, made to check and record the token ids that they are fed."""

import hashlib
from collections.abc import Iterable
from typing import Any

from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI

from hyperquant.config.schema import Evaluation
from hyperquant.core.errors import Problem, RunError
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.text.tokens import opening_tokens

_REQUESTS_AT_ONCE = 16
_SECONDS_FOR_A_REQUEST = 3600


class RecordsTokens:
    """A mixin for lm-eval's models that records each prompt, to show that two models were fed the same."""

    tokenizer: Any
    add_bos_token: bool | None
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

    def loglikelihood_rolling(self, *args: Any, **kwargs: Any) -> Any:
        """Scores whole texts as lm-eval does, without the tokenizer's BOS token, since lm-eval adds one here."""
        usual = self.add_bos_token
        self.add_bos_token = False
        try:
            return super().loglikelihood_rolling(*args, **kwargs)  # type: ignore[misc]
        finally:
            self.add_bos_token = usual


class InProcess(RecordsTokens, HFLM):  # type: ignore[misc]
    """A transformers model that runs in this process."""

    def start_task(self, options: Evaluation) -> None:
        super().start_task(options)
        self.batch_size_per_gpu = options.batch_size or 1

    def _model_call(self, inps: Any, *args: Any, **kwargs: Any) -> Any:
        # A row of one token is padded with zeros, which may be the BOS token's id.
        self._record_tokens(_without_trailing_zeros(row) for row in inps.tolist())
        return super()._model_call(inps, *args, **kwargs)

    def _model_generate(self, context: Any, *args: Any, **kwargs: Any) -> Any:
        unpadded = []
        for row, mask in zip(context, kwargs["attention_mask"], strict=True):
            unpadded.append(row[mask.bool()].tolist())
        self._record_tokens(unpadded)
        return super()._model_generate(context, *args, **kwargs)


class Served(RecordsTokens, LocalCompletionsAPI):  # type: ignore[misc]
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

    def start_task(self, options: Evaluation) -> None:
        super().start_task(options)
        self.add_bos_token = bool(opening_tokens(self.tokenizer)) and not options.chat_template

    def _create_payload(self, messages: Any, *args: Any, **kwargs: Any) -> Any:
        self._record_tokens(list(row) for row in messages)
        return super()._create_payload(messages, *args, **kwargs)


def _without_trailing_zeros(row: list[int]) -> list[int]:
    while len(row) > 1 and row[-1] == 0:
        row.pop()
    return row
