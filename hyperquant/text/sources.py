"""Resolves the name of a text source, and reads its first documents."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from hyperquant.config import catalog
from hyperquant.config.schema import Recipe, TextChoice
from hyperquant.core.errors import Problem, RequestError, did_you_mean
from hyperquant.core.locations import absolute
from hyperquant.core.private import GENERAL, SELF, last_name
from hyperquant.core.spelling import nearest
from hyperquant.text import files, rows
from hyperquant.text.notes import Notes
from hyperquant.text.rows import Document

Purpose = Literal["calibration", "evaluation"]
_NAME_KEYS: dict[Purpose, str] = {"calibration": "dataset", "evaluation": "text"}
_HUB_ID = re.compile(r"\w[\w-]*(/\w[\w.-]*)?", re.ASCII)
_ONE_SPACE = re.compile(r"^ (?=\S)", re.MULTILINE)
_INDENTATION = re.compile(r"^(  |\t)", re.MULTILINE)
# More than any tokenizer needs, so that a long text need not be read to its end.
_CHARACTERS_PER_TOKEN = 12


@dataclass(frozen=True)
class TextSource:
    """Where the text for one purpose comes from (a file, a data set, `general` or `self`), and how much to take."""

    purpose: Purpose
    name: str
    choice: TextChoice
    own_key: str | None = None
    """The recipe key that names it, if that is not its purpose's."""

    @property
    def key(self) -> str:
        """Return the recipe key that names this source, for messages."""
        return self.own_key or f"recipe.{self.purpose}.{_NAME_KEYS[self.purpose]}"

    @property
    def short_name(self) -> str:
        """Return the name without a file's folder, for warnings."""
        return str(last_name(self.name))


@dataclass(frozen=True)
class Corpus:
    """The documents that were read from a source."""

    source: TextSource
    documents: tuple[Document, ...] = ()
    rows: tuple[int, ...] = ()
    """The number of each document's row."""
    is_running_text: bool = False
    """One long text that is cut into samples, rather than one sample to a document."""
    column: str | None = None
    """The columns that were read and those that were not, in words: "prompt + completion (left out: id)"."""
    warnings: tuple[str, ...] = ()
    """What was skipped or was in doubt. They name rows and columns, and quote none of the text."""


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

    resolved: dict[str, str | None] = {}
    perplexity = recipe.evaluation.perplexity
    if perplexity and perplexity.lower() == "wikitext":
        resolved["perplexity"] = "wikitext"
    elif perplexity and perplexity.lower() in (GENERAL, SELF):
        as_text = f"recipe.evaluation.text={perplexity.lower()}"
        fix = f"Name wikitext or a .txt file. With {as_text}, fidelity has its perplexity."
        problems.append(Problem("recipe.evaluation.perplexity", f"{perplexity} is not one running text.", fix))
        resolved["perplexity"] = None
    elif perplexity:
        resolved["perplexity"] = str(absolute(perplexity))
    if isinstance(recipe.evaluation.answers, str):
        prompts = absolute(recipe.evaluation.answers)
        if prompts.suffix.lower() not in files.SUFFIXES or not os.path.isfile(prompts):  # noqa: PTH113
            fix = f"Use true for the built-in prompts, or name a {', '.join(files.SUFFIXES)} file."
            problems.append(Problem("recipe.evaluation.answers", f"{prompts} is no file of prompts.", fix))
        resolved["answers"] = str(prompts)
    if resolved:
        recipe = recipe.model_copy(update={"evaluation": recipe.evaluation.model_copy(update=resolved)})
    return recipe, problems


def read_corpus(source: TextSource) -> Corpus:
    """Read as many documents from a resolved source as its samples need, or raise RequestError if it has none.

    `general` and `self` have no documents, since their samples depend on the model.
    """
    if source.name in (GENERAL, SELF):
        return Corpus(source)
    path = Path(source.name)
    named = catalog.datasets().get(source.name)
    column = source.choice.column
    notes = Notes(source.name, f"recipe.{source.purpose}.column")
    if path.is_absolute():
        table = files.read_rows(path, column, notes)
    else:
        from hyperquant.text.hub import stream_rows

        table = stream_rows(source, named)

    if named:
        column = column or named.column
    documents = rows.documents(table, column, notes)
    if named and named.joined:
        lines = (str(document).strip() for _, document in documents)
        corpus = Corpus(source, (_running_text(lines, source.choice),), is_running_text=True, column=column)
    elif path.suffix.lower() in files.RUNNING_TEXT:
        corpus = Corpus(source, (_running_text(table, source.choice),), is_running_text=True)
    else:
        by_row = dict(islice(documents, source.choice.samples))
        notes.require_one_text()
        taken = tuple(by_row.values())
        corpus = Corpus(source, taken, tuple(by_row), column=notes.column(), warnings=notes.warnings())

    if any(corpus.documents):
        return corpus
    if corpus.column:
        message = f"{source.name} holds no text in {corpus.column}."
        raise RequestError(Problem(source.key, message, f"Choose another column with {notes.column_key}=NAME."))
    raise RequestError(Problem(source.key, f"{source.name} holds no text.", "Name another source, or general."))


def _resolve(source: TextSource) -> str:
    """Return a known name in lower case, a file's absolute path, or a hub id as it was typed."""
    known = [GENERAL, SELF, *catalog.datasets()]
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

    close = nearest(source.name, known)
    # A longer name, such as general_knowledge, may well be a data set of its own.
    if close and "/" not in source.name and len(source.name) <= len(close[0]) + 2:
        raise RequestError(Problem(source.key, f"There is no text source '{source.name}'.", did_you_mean(close)))
    return source.name


def _running_text(lines: Iterable[str], choice: TextChoice) -> str:
    """Join as many lines as the samples need, with their indentation and without the empty ones."""
    characters_wanted = choice.samples * choice.seq_len * _CHARACTERS_PER_TOKEN
    taken = []
    for line in filter(None, map(str.rstrip, lines)):
        taken.append(line[: characters_wanted + 1])
        characters_wanted -= len(line.lstrip())
        if characters_wanted <= 0:
            break
    text = "\n".join(taken)
    # Where hardly a line is indented further, as in WikiText's files, one space is a margin and not indentation.
    if len(_ONE_SPACE.findall(text)) > 10 * len(_INDENTATION.findall(text)):
        return _ONE_SPACE.sub("", text)
    return text
