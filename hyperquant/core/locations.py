"""Where hyperquant's own files are."""

import os
from pathlib import Path

from platformdirs import user_cache_path

_PACKAGE = Path(__file__).parents[1]
# A wheel holds conf/, recipes/ and the example inside the package; a checkout holds them beside it.
_DATA = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent

CONF = _DATA / "conf"
SHIPPED_RECIPES = _DATA / "recipes"
EXAMPLE_TASK = _DATA / "docs" / "examples" / "task"


def cache_folder() -> Path:
    """Return the folder that HYPERQUANT_CACHE names, or else ours in the user's cache."""
    return Path(os.environ.get("HYPERQUANT_CACHE") or user_cache_path("hyperquant"))


def absolute(path: str | Path, base: Path | None = None) -> Path:
    """Return a path that the user typed, with `~` and `..` worked out, from `base` or the working folder."""
    # Unlike Path.expanduser, this leaves a name such as "~draft" alone instead of raising.
    expanded = os.path.expanduser(path)  # noqa: PTH111
    start = base or Path.cwd()
    return (start / expanded).resolve()
