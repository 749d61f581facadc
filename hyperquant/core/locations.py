"""Where hyperquant's own files are."""

import os
from pathlib import Path

from platformdirs import user_cache_path

_PACKAGE = Path(__file__).parents[1]
# A wheel holds conf/ and recipes/ inside the package; a checkout holds them beside it.
_DATA = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent

CONF = _DATA / "conf"
SHIPPED_RECIPES = _DATA / "recipes"


def cache_folder() -> Path:
    return Path(os.environ.get("HYPERQUANT_CACHE") or user_cache_path("hyperquant"))


def absolute(path: str | Path, base: Path | None = None) -> Path:
    """A path as the user typed it, with `~` and `..` worked out."""
    # Unlike Path.expanduser, this leaves a name such as "~draft" alone instead of raising.
    return ((base or Path.cwd()) / os.path.expanduser(path)).resolve()  # noqa: PTH111
