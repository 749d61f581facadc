"""The config and the files beside the weights are the source's."""

import filecmp
import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hyperquant.core.errors import Problem
from hyperquant.formats.quark.contents import Contents
from hyperquant.model.checkpoint import CONFIG, Checkpoint, name_in_export

_COPY = "Copy it from the source."
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model")
_SAVED_BY_TOKENIZER = {*_TOKENIZER_FILES, "merges.txt", "special_tokens_map.json", "added_tokens.json"}
_BOOKKEEPING = {"transformers_version", "_name_or_path", "_from_model_config", "is_local", "local_files_only"}


def check_files(contents: Contents) -> Iterator[Problem]:
    source, export = contents.source, contents.export
    if source is None:
        if not any(file in _TOKENIZER_FILES or file.endswith(".tiktoken") for file in export.files):
            yield Problem("tokenizer.json", "The checkpoint has no tokenizer.", _COPY)
        return
    wanted = [file for file in source.auxiliary_files if contents.is_ours or not _is_for_people(file)]
    wrong = [
        file
        for file in wanted
        if (copy := name_in_export(file)) not in export.files
        or not filecmp.cmp(source.path(file), export.path(copy), shallow=False)
    ]
    if wrong and not contents.is_ours:
        wrong = _unexplained_by_saving(wrong, source, export)
    for file in wrong:
        what = (
            "It differs from the source's." if file in export.files else "The source has this file, but it is missing."
        )
        yield Problem(file, what, _COPY)


def check_config(contents: Contents) -> Iterator[Problem]:
    if contents.source is None:
        return
    source, export, kind = contents.source.config, contents.export.config, contents.source.model_type
    # A rotated or quantized head no longer equals the embedding.
    own_head = contents.declared.rotated or any(q.source and q.source.role == "head" for q in contents.quantized)
    changes = _changes(source, export, own_head)
    if changes and not contents.is_ours:
        changes = _changes(_with_defaults(source, kind), _with_defaults(export, kind), own_head)
    for key, (before, after) in changes.items():
        yield Problem(
            f"{CONFIG}: {key}", f"It is {after!r}, but the source has {before!r}.", "Restore the source's value."
        )


def _changes(source: dict[str, Any], export: dict[str, Any], own_head: bool) -> dict[str, tuple[Any, Any]]:
    before, after = _flat(source), _flat(export)
    return {
        key: (before.get(key), after.get(key))
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key)
        and not key.startswith("quantization_config")
        and not (own_head and key.endswith("tie_word_embeddings"))
    }


def _flat(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if key not in _BOOKKEEPING:
            flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _is_for_people(file: str) -> bool:
    return not file.endswith((".json", ".jinja", ".model", ".tiktoken", ".py", "merges.txt", "vocab.txt"))


def _with_defaults(config: dict[str, Any], model_type: str) -> dict[str, Any]:
    """Other tools save the config through transformers, which renames old keys and spells out defaults."""
    from transformers import CONFIG_MAPPING

    try:
        return dict(
            json.loads(CONFIG_MAPPING[model_type].from_dict(json.loads(json.dumps(config))).to_json_string(False))
        )
    except Exception:  # A type or a value that transformers does not take is compared as it is written.
        return config


def _unexplained_by_saving(files: list[str], source: Checkpoint, export: Checkpoint) -> list[str]:
    """Leaves out the files that are as transformers itself would save the source's."""
    from transformers import AutoTokenizer, GenerationConfig

    def same(file: str) -> bool:
        saved = folder / file
        if not saved.exists() or file not in export.files:
            return False
        if not file.endswith(".json"):
            return filecmp.cmp(saved, export.path(file), shallow=False)
        try:
            return _flat(json.loads(saved.read_bytes())) == _flat(json.loads(export.path(file).read_bytes()))
        except (ValueError, AttributeError):
            return False

    with TemporaryDirectory() as name:
        folder, explained = Path(name), set()
        if "generation_config.json" in files:
            GenerationConfig.from_pretrained(source.path(".")).to_json_file(folder / "generation_config.json")
            explained |= {"generation_config.json"} if same("generation_config.json") else set()
        if "tokenizer_config.json" in files and "auto_map" not in source.config:
            saved = [
                Path(path).name for path in AutoTokenizer.from_pretrained(source.path(".")).save_pretrained(folder)
            ]
            explained |= {*saved, *_SAVED_BY_TOKENIZER} if all(map(same, saved)) else set()
    return [file for file in files if file not in explained]
