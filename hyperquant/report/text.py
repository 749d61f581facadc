"""Tables and users' words, as they are shown."""

import html
import re
from collections.abc import Sequence
from itertools import compress

from rich import box
from rich.table import Table
from rich.text import Text

from hyperquant.core.console import inert

Cells = tuple[list[str], list[list[object]]]
"""A table's header and its rows."""
_MARKDOWN_SYNTAX = re.compile(
    r"^[#+=-]"  # Starts a heading or a list.
    r"|[\\`*\[\]|~$]"  # Has a meaning anywhere in a line.
    r"|(?<![^\W_])_|_(?![^\W_])"  # An underscore is emphasis, unless it is inside a word.
)


def table(header: list[str], rows: list[list[object]], numeric_from: int | None = None) -> Table:
    """Returns a table for the terminal. Columns from the index `numeric_from` on are aligned right."""
    grid = Table(box=box.SIMPLE_HEAD, show_header=any(header), pad_edge=False, show_edge=False)
    for index, title in enumerate(header):
        is_numeric = numeric_from is not None and index >= numeric_from
        grid.add_column(Text(inert(title)), justify="right" if is_numeric else "left", overflow="fold", no_wrap=False)
    for row in rows:
        cells = [Text(inert(cell)) for cell in row]
        grid.add_row(*cells)
    return grid


def in_markdown(value: object) -> str:
    """Returns `value` as one line that Markdown shows as it is: no HTML, links, emphasis or table borders."""
    line = " ".join(inert(value).split())
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", html.escape(line, quote=False))


def markdown_table(header: list[str], rows: list[list[object]]) -> str:
    """Returns a Markdown table in which every cell is escaped."""
    lines = [_markdown_row(header), "|" + " --- |" * len(header), *map(_markdown_row, rows)]
    return "\n".join(lines) + "\n"


def _markdown_row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(in_markdown, cells))} |"


def without_empty_columns(header: list[str], rows: list[list[object]]) -> Cells:
    """Returns a copy of the header and rows without the columns whose cells are all empty strings."""
    is_filled = [any(row[index] != "" for row in rows) for index in range(len(header))]
    return list(compress(header, is_filled)), [list(compress(row, is_filled)) for row in rows]
