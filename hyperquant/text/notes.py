"""Keeps account of what was read from a source and of what was left out."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from hyperquant.core.errors import Problem, RequestError, some
from hyperquant.core.private import last_name

# A title or a summary is far shorter than its text.
_SHARE_OF_A_RIVAL = 0.5


@dataclass
class Notes:
    """What the readers noticed in one source. It holds names and row numbers, never the text itself."""

    name: str = ""
    column_key: str = ""
    """The recipe key that chooses a column, for messages."""
    row: int = 0
    """The number of the row that is being read."""
    chosen: dict[str, None] = field(default_factory=dict)
    unused: dict[str, None] = field(default_factory=dict)
    characters_fed: int = 0
    rivals: Counter[str] = field(default_factory=Counter)
    """For each unused column that could have been the text, how many characters it would have given."""
    rows_by_remark: dict[str, list[int]] = field(default_factory=dict)
    parts_left_out: Counter[str] = field(default_factory=Counter)
    """How many parts of messages were not text, by their type."""

    def choose(self, columns: list[str]) -> None:
        """Record the columns that this row's sample was made of."""
        self.chosen[" + ".join(columns)] = None

    def leave_out(self, *names: str) -> None:
        """Record columns or fields that are not fed."""
        self.unused.update(dict.fromkeys(names))

    def warn(self, remark: str) -> None:
        """Record a sentence about this row, or about the whole file if no row has been read yet."""
        rows = self.rows_by_remark.setdefault(remark, [])
        if self.row and self.row not in rows[-1:]:
            rows.append(self.row)

    def refusal(self, message: str, fix: str = "") -> RequestError:
        """Return the error for this row, which cannot be read for the reason in `message`."""
        fix = fix or f"Correct the row, or choose a column with {self.column_key}=NAME."
        return RequestError(Problem(in_rows(self.name, [self.row]), message, fix))

    def require_one_text(self) -> None:
        """Raise RequestError if a column that was not fed holds about as much text as those that were, or more."""
        for name, characters in self.rivals.most_common(1):
            if characters >= _SHARE_OF_A_RIVAL * self.characters_fed:
                message = f"Both {some(self.chosen, 1)} and {name} hold text, so it is not clear which to feed."
                fix = f"Choose with {self.column_key}=NAME, or several with NAME+NAME."
                raise RequestError(Problem(str(last_name(self.name)), message, fix))

    def column(self) -> str | None:
        """Return the chosen columns and the unused ones in words, or None if the rows had no columns."""
        if not self.chosen:
            return None
        words = some(self.chosen)
        if self.unused:
            words += f" (left out: {column_names(self.unused)})"
        return words

    def warnings(self) -> tuple[str, ...]:
        """Return one warning for each kind of loss, with the rows that it concerns."""
        name = str(last_name(self.name))
        warnings = [f"{in_rows(name, rows)}: {remark}" for remark, rows in self.rows_by_remark.items()]
        if self.parts_left_out:
            counts = ", ".join(f"{count} {kind}" for kind, count in self.parts_left_out.items())
            warnings.append(f"{name}: Parts of messages that are not text were left out ({counts}).")
        return tuple(warnings)


def in_rows(name: str, rows: list[int]) -> str:
    """Return a source's name and the first of some rows, as in "a.csv, rows 1, 2, 5 and 9 more"."""
    if not rows:
        return name
    if len(rows) == 1:
        return f"{name}, row {rows[0]}"
    return f"{name}, rows {some(map(str, rows))}"


def column_names(names: Iterable[str]) -> str:
    """Return some of these names in words. A long one may be the user's text, as in a table with no header."""
    return some([name if len(name) <= 32 and len(name.split()) <= 3 else "a long name" for name in names], 8)
