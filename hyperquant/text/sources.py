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
    purpose: Purpose
    name: str
    choice: TextChoice

    @property
    def key(self) -> str:
        return f"recipe.{self.purpose}.{_NAME_KEYS[self.purpose]}"


@dataclass(frozen=True)
class Corpus:
    source: TextSource
    documents: tuple[Document, ...] = ()
    is_running_text: bool = False
    """One long text that is cut into samples, rather than one sample to a document."""


def text_source(recipe: Recipe, purpose: Purpose) -> TextSource | None:
    choice = getattr(recipe, purpose)
    name = getattr(choice, _NAME_KEYS[purpose])
    return TextSource(purpose, name, choice) if name else None


def resolve_text(recipe: Recipe) -> tuple[Recipe, list[Problem]]:
    """The recipe with known names in lower case and files by absolute path."""
    problems: list[Problem] = []
    for purpose, key in _NAME_KEYS.items():
        if source := text_source(recipe, purpose):
            try:
                choice = source.choice.model_copy(update={key: _resolve(source)})
                recipe = recipe.model_copy(update={purpose: choice})
            except RequestError as error:
                problems += error.problems
    if name := recipe.evaluation.perplexity:
        name = "wikitext" if name.lower() == "wikitext" else str(absolute(name))
        recipe = recipe.model_copy(update={"evaluation": recipe.evaluation.model_copy(update={"perplexity": name})})
    return recipe, problems


def read_corpus(source: TextSource) -> Corpus:
    """For a resolved source. `self` has no documents until the model is loaded."""
    if source.name == SELF:
        return Corpus(source)
    path = Path(source.name)
    named = catalog.datasets().get(source.name)
    if path.is_absolute():
        table = files.read_rows(path, source.choice.column)
    else:
        from hyperquant.text.hub import stream_rows

        table = stream_rows(source, named)
    column = source.choice.column or (named.column if named else None)
    documents = rows.documents(table, column, source.name, f"recipe.{source.purpose}.column")
    running = named.joined if named else path.suffix.lower() in files.RUNNING_TEXT
    taken = _enough_lines(documents, source.choice) if running else tuple(islice(documents, source.choice.samples))
    if not any(taken):
        raise RequestError(Problem(source.key, f"{source.name} holds no text.", "Name another source, or self."))
    return Corpus(source, taken, running)


def _resolve(source: TextSource) -> str:
    known = [SELF, *catalog.datasets()]
    if source.name.lower() in known:
        return source.name.lower()
    path = absolute(source.name)
    is_table = path.suffix.lower() in files.SUFFIXES
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises on an overlong name)
        if is_table and path.is_file():
            return str(path)
        message, fix = f"{path} is not a file of a known type.", f"Name a {', '.join(files.SUFFIXES)} file."
    elif is_table or not _HUB_ID.fullmatch(source.name):
        message, fix = f"There is no file {path}.", f"Check the path, or use one of {', '.join(known)}."
    elif "/" not in source.name and (close := nearest(source.name, known, cutoff=0.7)):
        message, fix = f"There is no text source '{source.name}'.", f"Did you mean {close[0]}?"
    else:
        return source.name
    raise RequestError(Problem(source.key, message, fix))


def _enough_lines(lines: Iterator[Document], choice: TextChoice) -> tuple[str]:
    wanted = choice.samples * choice.seq_len * _CHARACTERS_PER_TOKEN
    taken = []
    for line in map(str, lines):
        taken.append(line[:wanted])
        wanted -= len(line)
        if wanted <= 0:
            break
    return ("\n".join(taken),)
