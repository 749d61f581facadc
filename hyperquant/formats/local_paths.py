"""Takes out of a source's files the paths that its trainer left in them, since an export gets published."""

import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any

from hyperquant.core.private import without_folders
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.files import ADAPTER_CARD, SOURCE_CARD, name_in_export

# They say where something was when the model was saved. Loaders look in the model's own folder instead.
_BOOKKEEPING_KEY = re.compile(r".*(name_or_path|_file|_dir)|base_model|model_name")
_HUB_ID_OR_NAME = re.compile(r"(\w[\w.-]*/)?[^/\\]*|https?://\S+")
_BASE_IN_A_CARD = re.compile(r"base_model:(?:adapter:| +|\s+- )['\"]?([^\r\n'\"\[]+)")


def without_paths(settings: Any) -> Any:
    """Returns a copy of a config, without the keys that only record a local path."""
    if not isinstance(settings, dict):
        return json.loads(json.dumps(settings))
    kept = {}
    for key, value in settings.items():
        if not (isinstance(value, str) and _BOOKKEEPING_KEY.fullmatch(key) and _is_a_path(value)):
            kept[key] = without_paths(value)
    return kept


def cleaned(source: Checkpoint, file: str) -> bytes | None:
    """Returns what the export's copy of a source's file holds, or None if that is the file as it is."""
    if file.endswith("config.json"):
        return _cleaned_config(source.path(file).read_bytes())
    if _is_a_local_card(source, file):
        return without_folders(_without_recorded_paths(source, file)).encode(errors="surrogateescape")
    return None


def is_cleaned_copy(copy: Path, source: Checkpoint, file: str) -> bool:
    """Whether `copy` is the source's file but for its paths. The answer is the same on any machine."""
    if file.endswith("config.json"):
        return copy.read_bytes() == _cleaned_config(source.path(file).read_bytes())
    if name_in_export(file) not in (SOURCE_CARD, ADAPTER_CARD):
        return False
    # Which other paths were cut depends on the disk of the machine that made the copy.
    anything_for_a_path = re.sub(r"/.*/", "\0", _without_recorded_paths(source, file))
    pattern = ".*".join(map(re.escape, anything_for_a_path.split("\0")))
    return re.fullmatch(pattern, copy.read_bytes().decode(errors="surrogateescape")) is not None


def _is_a_path(name: str) -> bool:
    return not _HUB_ID_OR_NAME.fullmatch(name)


def _is_a_local_card(source: Checkpoint, file: str) -> bool:
    """The card of a model on the hub was written elsewhere, and is published already."""
    owner = {ADAPTER_CARD: source.parts[0], SOURCE_CARD: source.parts[-1]}.get(name_in_export(file))
    return owner is not None and Path(owner.name).is_absolute()


def _without_recorded_paths(source: Checkpoint, file: str) -> str:
    """A card's text, without the paths from which its trainer loaded a model. Those may be another machine's."""
    card = source.path(file).read_bytes().decode(errors="surrogateescape")
    recorded = set(_BASE_IN_A_CARD.findall(card))
    for part in source.parts:
        recorded.update(str(value) for key, value in part.config.items() if key.endswith("name_or_path"))
    for path in sorted(filter(_is_a_path, recorded), key=len, reverse=True):
        # YAML may fold a long value at any of its spaces.
        spelt = r"\s+".join(map(re.escape, path.split()))
        name = PureWindowsPath(path.strip()).name
        if name.strip("."):
            card = re.sub(rf"(?<![\w./-]){spelt}(?![\w-])", name, card)
    return card


def _cleaned_config(content: bytes) -> bytes | None:
    try:
        settings = json.loads(content)
    except ValueError:
        return None
    kept = without_paths(settings)
    if json.dumps(kept) == json.dumps(settings):
        return None
    return (json.dumps(kept, indent=2) + "\n").encode()
