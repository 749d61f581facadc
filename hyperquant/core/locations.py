"""Where hyperquant's own files are."""

import os
import tempfile
from contextlib import suppress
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
    return Path(os.environ.get("HYPERQUANT_CACHE") or writable(user_cache_path("hyperquant")))


def writable(cache: Path) -> Path:
    """Return a cache's folder or, if that cannot be written, as in a read-only home, a private temporary one."""
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        if os.access(cache, os.W_OK):
            return cache
    private = Path(tempfile.gettempdir()) / f"hyperquant-{os.getuid()}"
    private.mkdir(mode=0o700, exist_ok=True)
    # Code is loaded from a cache, so nobody else may have made this one.
    if private.lstat().st_uid != os.getuid():
        private = Path(tempfile.mkdtemp(prefix="hyperquant-"))
    return private / cache.name


def absolute(path: str | Path, base: Path | None = None) -> Path:
    """Return a path that the user typed, with `~` and `..` worked out, from `base` or the working folder."""
    # Unlike Path.expanduser, this leaves a name such as "~draft" alone instead of raising.
    expanded = os.path.expanduser(path)  # noqa: PTH111
    start = base or Path.cwd()
    return (start / expanded).resolve()
