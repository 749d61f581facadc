"""The digests by which a run's recipe says which local files it was made with."""

import codecs
import operator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, StringConstraints

from hyperquant.config.base import Frozen

Digest = Annotated[str, StringConstraints(pattern=r"^\w{1,64}$", to_lower=True)]
UNKNOWN = "unknown"
"""The digest of a file that a recipe from the hub names without giving one. No file matches it."""

_TEXT_SUFFIXES = (".txt", ".md", ".jsonl", ".json", ".csv", ".tsv", ".yaml", ".yml", ".py")
_CHUNK_BYTES = 1 << 20


class Digests(Frozen):
    """What the recipe's local model, texts and tasks held when it was written."""

    model: Digest | None = Field(default=None, exclude_if=operator.not_)
    base_model: Digest | None = Field(default=None, exclude_if=operator.not_)
    calibration: Digest | None = Field(default=None, exclude_if=operator.not_)
    evaluation: Digest | None = Field(default=None, exclude_if=operator.not_)
    perplexity: Digest | None = Field(default=None, exclude_if=operator.not_)
    answers: Digest | None = Field(default=None, exclude_if=operator.not_)
    tasks: dict[str, Digest] = Field(default={}, exclude_if=operator.not_)
    """Only those from a `task_dir`."""


@dataclass(frozen=True)
class PathKey:
    """A key of the recipe whose value may be a path."""

    name: str
    """The key under which `Digests` has the file's digest."""
    section: str | None
    key: str
    title: str

    @property
    def is_model(self) -> bool:
        return self.section is None

    @property
    def override(self) -> str:
        """What sets it on the command line."""
        if self == MODEL_KEY:
            return self.key
        return ".".join(filter(None, ("recipe", self.section, self.key)))

    def holder(self, data: dict[str, Any]) -> dict[str, Any]:
        """The mapping among a recipe's keys that has this key, or would have it."""
        return data.get(self.section, {}) if self.section else data

    def value(self, data: dict[str, Any]) -> str | None:
        """Its value among a recipe's keys, if that is text."""
        value = self.holder(data).get(self.key)
        if isinstance(value, str):
            return value
        return None


MODEL_KEY = PathKey("model", None, "model", "model")
BASE_KEY = PathKey("base_model", None, "base_model", "base model")
TEXT_KEYS = (
    PathKey("calibration", "calibration", "dataset", "calibration text"),
    PathKey("evaluation", "evaluation", "text", "evaluation text"),
    PathKey("perplexity", "evaluation", "perplexity", "perplexity text"),
    PathKey("answers", "evaluation", "answers", "file of prompts"),
)
PATH_KEYS = (MODEL_KEY, BASE_KEY, *TEXT_KEYS)


def content_digest(path: Path) -> str:
    """The digest of a file. In a text, a BOM and the kind of line ending do not count, since git may change them."""
    # The schema imports this file, and `hyperquant list` should not wait for these.
    import xxhash

    from hyperquant.core.cache import cached_for_file

    def read() -> str:
        is_text = path.suffix.lower() in _TEXT_SUFFIXES
        hasher = xxhash.xxh3_128()
        with path.open("rb") as file:
            if not is_text or file.read(len(codecs.BOM_UTF8)) != codecs.BOM_UTF8:
                file.seek(0)
            while chunk := file.read(_CHUNK_BYTES):
                if is_text:
                    if chunk.endswith(b"\r"):
                        chunk += file.read(1)
                    chunk = chunk.replace(b"\r\n", b"\n")
                hasher.update(chunk)
        return hasher.hexdigest()

    return cached_for_file("contents", path, read)
