"""Resolves the name of a text source, and reads its first documents."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from hyperquant.config import catalog
from hyperquant.config.schema import Recipe, TextChoice
from hyperquant.core.errors import Problem, RequestError, nearest
from hyperquant.core.locations import absolute
from hyperquant.text import files, rows
from hyperquant.text.rows import Document

SELF = "self"
Purpose = Literal["calibration", "evaluation"]
_NAME_KEYS: dict[Purpose, str] = {"calibration": "dataset", "evaluation": "text"}
_HUB_ID = re.compile(r"\w[\w-]*(/\w[\w.-]*)?", re.ASCII)
# More than any tokenizer needs, so that a long text need not be read to its end.
_CHARACTERS_PER_TOKEN = 12


@dataclass(frozen=True)
class TextSource:
    """Where the text for one purpose comes from (a file, a data set or `self`), and how much of it to take."""

    purpose: Purpose
    name: str
    choice: TextChoice

    @property
    def key(self) -> str:
        """Return the recipe key that names this source, for messages."""
        return f"recipe.{self.purpose}.{_NAME_KEYS[self.purpose]}"


@dataclass(frozen=True)
class Corpus:
    """The documents that were read from a source."""

    source: TextSource
    documents: tuple[Document, ...] = ()
    is_running_text: bool = False
    """One long text that is cut into samples, rather than one sample to a document."""


def text_source(recipe: Recipe, purpose: Purpose) -> TextSource | None:
    """Return the source that the recipe names for `purpose`, or None if it names none."""
    choice = getattr(recipe, purpose)
    name = getattr(choice, _NAME_KEYS[purpose])
    if not name:
        return None
    return TextSource(purpose, name, choice)


def resolve_text(recipe: Recipe) -> tuple[Recipe, list[Problem]]:
    """Return the recipe with known names in lower case and files by absolute path, and its wrong sources."""
    problems: list[Problem] = []
    for purpose, key in _NAME_KEYS.items():
        source = text_source(recipe, purpose)
        if source is None:
            continue
        try:
            choice = source.choice.model_copy(update={key: _resolve(source)})
            recipe = recipe.model_copy(update={purpose: choice})
        except RequestError as error:
            problems += error.problems

    if recipe.evaluation.perplexity:
        perplexity_text = _resolve_perplexity_text(recipe.evaluation.perplexity)
        evaluation = recipe.evaluation.model_copy(update={"perplexity": perplexity_text})
        recipe = recipe.model_copy(update={"evaluation": evaluation})
    return recipe, problems


def read_corpus(source: TextSource) -> Corpus:
    """Read as many documents from a resolved source as its samples need, or raise RequestError if it has none.

    `self` has no documents until the model is loaded.
    """
    if source.name == SELF:
        return Corpus(source)
    path = Path(source.name)
    named = catalog.datasets().get(source.name)
    column = source.choice.column
    if path.is_absolute():
        table = files.read_rows(path, column)
    else:
        from hyperquant.text.hub import stream_rows

        table = stream_rows(source, named)

    if named:
        column = column or named.column
        is_running_text = named.joined
    else:
        is_running_text = path.suffix.lower() in files.RUNNING_TEXT
    documents = rows.documents(table, column, source.name, f"recipe.{source.purpose}.column")
    taken: tuple[Document, ...]
    if is_running_text:
        taken = (_join_enough_lines(documents, source.choice),)
    else:
        taken = tuple(islice(documents, source.choice.samples))
    if not any(taken):
        raise RequestError(Problem(source.key, f"{source.name} holds no text.", "Name another source, or self."))
    return Corpus(source, taken, is_running_text)


def _resolve(source: TextSource) -> str:
    """Return a known name in lower case, a file's absolute path, or a hub id as it was typed."""
    known = [SELF, *catalog.datasets()]
    if source.name.lower() in known:
        return source.name.lower()

    path = absolute(source.name)
    has_known_suffix = path.suffix.lower() in files.SUFFIXES
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        if has_known_suffix and path.is_file():
            return str(path)
        fix = f"Name a {', '.join(files.SUFFIXES)} file."
        raise RequestError(Problem(source.key, f"{path} is not a file of a known type.", fix))
    if has_known_suffix or not _HUB_ID.fullmatch(source.name):
        fix = f"Check the path, or use one of {', '.join(known)}."
        raise RequestError(Problem(source.key, f"There is no file {path}.", fix))

    close = nearest(source.name, known, cutoff=0.7)
    if close and "/" not in source.name:
        fix = f"Did you mean {close[0]}?"
        raise RequestError(Problem(source.key, f"There is no text source '{source.name}'.", fix))
    return source.name


def _resolve_perplexity_text(name: str) -> str:
    if name.lower() == "wikitext":
        return "wikitext"
    return str(absolute(name))


def _join_enough_lines(lines: Iterator[Document], choice: TextChoice) -> str:
    characters_wanted = choice.samples * choice.seq_len * _CHARACTERS_PER_TOKEN
    taken = []
    for line in lines:
        text = str(line)
        taken.append(text[:characters_wanted])
        characters_wanted -= len(text)
        if characters_wanted <= 0:
            break
    return "\n".join(taken)
