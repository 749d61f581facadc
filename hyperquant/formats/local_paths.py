"""Takes out of a source's files the paths that its trainer left in them, since an export gets published."""

import json
import os
import re
from pathlib import Path
from typing import Any

from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.files import ADAPTER_CARD, SOURCE_CARD, name_in_export

# They say where something was when the model was saved. Loaders look in the model's own folder instead.
_BOOKKEEPING_KEY = re.compile(r".*(name_or_path|_file|_dir)|base_model|model_name")
_ABSOLUTE = re.compile(r"(/|~/|[A-Za-z]:\\)\S.*")
# peft's card has the tag base_model:adapter:PATH.
_PATH_IN_TEXT = re.compile(rb"(?:(?<![\w/.:~<-])|(?<=:adapter:))(/[^\s/\"'`<>()\[\],]+){2,}")
_SYSTEM_FOLDERS = (b"bin", b"dev", b"etc", b"lib", b"proc", b"sys", b"usr")


def without_paths(settings: Any) -> Any:
    """Returns a copy of a config, without the keys that only record an absolute path."""
    if not isinstance(settings, dict):
        return json.loads(json.dumps(settings))
    kept = {}
    for key, value in settings.items():
        if not (isinstance(value, str) and _BOOKKEEPING_KEY.fullmatch(key) and _ABSOLUTE.fullmatch(value)):
            kept[key] = without_paths(value)
    return kept


def cleaned(source: Checkpoint, file: str) -> bytes | None:
    """Returns what the export's copy of a source's file holds, or None if that is the file as it is."""
    if file.endswith("config.json"):
        return _cleaned_config(source.path(file).read_bytes())
    # The card of a model on the hub was written elsewhere, and is published already.
    owner = {ADAPTER_CARD: source.parts[0], SOURCE_CARD: source.parts[-1]}.get(name_in_export(file))
    if owner and Path(owner.name).is_absolute():
        return _PATH_IN_TEXT.sub(_last_name_if_here, source.path(file).read_bytes())
    return None


def is_cleaned_copy(copy: Path, source: Checkpoint, file: str) -> bool:
    """Whether `copy` is the source's file but for its paths. The answer is the same on any machine."""
    original = source.path(file)
    if file.endswith("config.json"):
        return copy.read_bytes() == _cleaned_config(original.read_bytes())
    if name_in_export(file) in (SOURCE_CARD, ADAPTER_CARD):
        return _PATH_IN_TEXT.sub(_last_name, copy.read_bytes()) == _PATH_IN_TEXT.sub(_last_name, original.read_bytes())
    return False


def _cleaned_config(content: bytes) -> bytes | None:
    try:
        settings = json.loads(content)
    except ValueError:
        return None
    kept = without_paths(settings)
    if json.dumps(kept) == json.dumps(settings):
        return None
    return (json.dumps(kept, indent=2) + "\n").encode()


def _last_name(path: re.Match[bytes]) -> bytes:
    return path[0].rpartition(b"/")[2]


def _last_name_if_here(path: re.Match[bytes]) -> bytes:
    """A card may also speak of /v1/completions or /path/to/model, which are no paths of this machine."""
    top = path[0].split(b"/")[1]
    if top in _SYSTEM_FOLDERS or not os.path.isdir(b"/" + top):  # noqa: PTH112 (Path takes no bytes)
        return path[0]
    return _last_name(path)
