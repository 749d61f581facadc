"""A folder with a merged model's config and small files, for libraries that read those from one folder."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hyperquant.model.files import CONFIG


def linked_folder(config: dict[str, Any], files: dict[str, Path]) -> Path:
    """A temporary folder with this config and links to these files. It has no weights, and ends with the process."""
    return Path(_made(json.dumps(config, indent=2), tuple(files.items())).name)


@cache
def _made(config: str, files: tuple[tuple[str, Path], ...]) -> TemporaryDirectory[str]:
    temporary = TemporaryDirectory(prefix="hyperquant-adapter-")
    folder = Path(temporary.name)
    (folder / CONFIG).write_text(config + "\n")
    for name, path in files:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(path)
    return temporary
