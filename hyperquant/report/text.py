"""Tables and users' words, as they are shown."""

import html
import re

from rich import box
from rich.table import Table
from rich.text import Text

from hyperquant.core.console import inert


def table(header: list[str], rows: list[list[object]], numeric_from: int | None = None) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_header=any(header), pad_edge=False, show_edge=False)
    for number, title in enumerate(header):
        is_numeric = numeric_from is not None and number >= numeric_from
        made.add_column(Text(inert(title)), justify="right" if is_numeric else "left", overflow="fold", no_wrap=False)
    for row in rows:
        made.add_row(*(Text(inert(cell)) for cell in row))
    return made


def in_markdown(value: object) -> str:
    """One line that Markdown shows as it is: no HTML, links, emphasis or table borders."""
    text = " ".join(inert(value).split())
    return re.sub(r"^[#+=-]|[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", html.escape(text, quote=False))


def markdown_table(header: list[str], rows: list[list[object]]) -> str:
    lines = [list(map(in_markdown, header)), ["---"] * len(header), *(list(map(in_markdown, row)) for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def without_empty_columns(header: list[str], rows: list[list[object]]) -> tuple[list[str], list[list[object]]]:
    kept = [index for index in range(len(header)) if any(row[index] != "" for row in rows)]
    return [header[index] for index in kept], [[row[index] for index in kept] for row in rows]
