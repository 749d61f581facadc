"""The config and the files beside the weights are the source's: copying them, and checking that.

Only the paths that a trainer left in them are taken out, since an export gets published.
"""

import filecmp
import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import Any

from hyperquant.core.errors import Problem
from hyperquant.core.files import writing
from hyperquant.core.private import without_folders
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.files import ADAPTER_CARD, CONFIG, SOURCE_CARD, is_for_people, is_vocabulary, name_in_export

_COPY = "Copy it from the source."
_SAVED_BY_TOKENIZER = {
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "tekken.json",
    "tiktoken.model",
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
}
_BOOKKEEPING = {"transformers_version", "_name_or_path", "_from_model_config", "is_local", "local_files_only"}
# They say where something was when the model was saved. Loaders look in the model's own folder instead.
_BOOKKEEPING_KEY = re.compile(r".*(name_or_path|_file|_dir)|base_model|model_name")
_HUB_ID_OR_NAME = re.compile(r"(\w[\w.-]*/)?[^/\\]*|https?://\S+")
_BASE_IN_A_CARD = re.compile(r"base_model:(?:adapter:| +|\s+- )['\"]?([^\r\n'\"\[]+)")


def copy_files(source: Checkpoint, files: Iterable[str], export: Path) -> None:
    """Copies these files of the source into the folder `export`, without the local paths in them."""
    for file in files:
        (export / file).parent.mkdir(exist_ok=True)
        with writing(export / name_in_export(file)) as partial:
            content = cleaned(source, file)
            if content is None:
                shutil.copyfile(source.path(file), partial)
            else:
                partial.write_bytes(content)


def check_files(export: Checkpoint, source: Checkpoint | None, is_ours: bool) -> Iterator[Problem]:
    """Yields a fault for each file beside the source's weights that the export lacks or has changed.

    Without a source, it checks only that the export has a tokenizer. An export that `is_ours` keeps every file byte
    for byte but for its local paths, while other tools save some through transformers.
    """
    if not any(is_vocabulary(file) for file in export.files):
        yield Problem("tokenizer.json", "The checkpoint has no tokenizer.", _COPY)
    if source is None:
        return

    expected = [file for file in source.auxiliary_files if is_ours or not is_for_people(file)]
    wrong = [file for file in expected if not _has_copy(export, source, file)]
    if wrong and not is_ours:
        wrong = _unexplained_by_saving(wrong, source, export)

    for file in wrong:
        if file in export.files:
            yield Problem(file, "It differs from the source's.", _COPY)
        else:
            yield Problem(file, "The source has this file, but it is missing.", _COPY)


def check_config(export: Checkpoint, source: Checkpoint, is_ours: bool, own_head: bool) -> Iterator[Problem]:
    """Yields a fault for each setting in the export's config, outside its quantization, that is not the source's.

    An export with its `own_head` no longer ties it to the embedding.
    """
    changes = _changes(source.config, export.config, own_head)
    if changes and not is_ours:
        of_source, of_export = (_with_defaults(each.config, source.model_type) for each in (source, export))
        changes = _changes(of_source, of_export, own_head)
    for key, (before, after) in changes.items():
        message = f"It is {after!r}, but the source has {before!r}."
        yield Problem(f"{CONFIG}: {key}", message, "Restore the source's value.")


def _changes(source: dict[str, Any], export: dict[str, Any], own_head: bool) -> dict[str, tuple[Any, Any]]:
    before = _flat(without_paths(source))
    after = _flat(without_paths(export))
    changes = {}
    for key in sorted(before.keys() | after.keys()):
        may_differ = key.startswith("quantization_config") or (own_head and key.endswith("tie_word_embeddings"))
        if not may_differ and before.get(key) != after.get(key):
            changes[key] = (before.get(key), after.get(key))
    return changes


def _flat(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the nested settings under dotted keys, without transformers' bookkeeping."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if key in _BOOKKEEPING:
            continue
        if isinstance(value, dict):
            flat.update(_flat(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _with_defaults(config: dict[str, Any], model_type: str) -> dict[str, Any]:
    """Other tools save the config through transformers, which renames old keys and spells out defaults."""
    from transformers import CONFIG_MAPPING

    try:
        copy = json.loads(json.dumps(config))
        loaded = CONFIG_MAPPING[model_type].from_dict(copy)
        return dict(json.loads(loaded.to_json_string(False)))
    except Exception:  # A type or a value that transformers does not take is compared as it is written.
        return config


def _unexplained_by_saving(files: list[str], source: Checkpoint, export: Checkpoint) -> list[str]:
    """Leaves out the files that are as transformers itself would save the source's."""
    from transformers import AutoTokenizer, GenerationConfig

    explained = set()
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if "generation_config.json" in files:
            GenerationConfig.from_pretrained(source.path(".")).to_json_file(folder / "generation_config.json")
            if _is_as_saved("generation_config.json", folder, export):
                explained.add("generation_config.json")
        if "tokenizer_config.json" in files and "auto_map" not in source.config:
            paths = AutoTokenizer.from_pretrained(source.path(".")).save_pretrained(folder)
            saved = [Path(path).name for path in paths]
            if all(_is_as_saved(file, folder, export) for file in saved):
                explained.update(saved, _SAVED_BY_TOKENIZER)
    return [file for file in files if file not in explained]


def _is_as_saved(file: str, folder: Path, export: Checkpoint) -> bool:
    """Whether the export's file says the same as the one that transformers saved in `folder`."""
    saved = folder / file
    if not saved.exists() or file not in export.files:
        return False
    if not file.endswith(".json"):
        return filecmp.cmp(saved, export.path(file), shallow=False)
    try:
        return _flat(json.loads(saved.read_bytes())) == _flat(json.loads(export.path(file).read_bytes()))
    except (ValueError, AttributeError):
        return False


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
    # The card of a model on the hub was written elsewhere, and is published already.
    card_owner = {ADAPTER_CARD: source.parts[0], SOURCE_CARD: source.parts[-1]}.get(name_in_export(file))
    if card_owner and Path(card_owner.name).is_absolute():
        return without_folders(_without_recorded_paths(source, file)).encode(errors="surrogateescape")
    return None


def _has_copy(export: Checkpoint, source: Checkpoint, file: str) -> bool:
    """Whether the export has the source's file but for its paths. The answer is the same on any machine."""
    if name_in_export(file) not in export.files:
        return False
    copy = export.path(name_in_export(file))
    if filecmp.cmp(source.path(file), copy, shallow=False):
        return True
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
