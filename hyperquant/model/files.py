"""Tells apart the files in a model's folder: its weights, those that an export keeps, and the rest."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hyperquant.core.conf import read_conf

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
PICKLED_ADAPTER = "adapter_model.bin"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", PICKLED_ADAPTER)
"""peft reads the first of these that is there."""
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
PROCESSORS_TEMPLATE = "chat_template.json"
CARD = "README.md"
SOURCE_CARD = "README.source.md"
"""Where an export keeps the source's card, since it has one of its own."""
ADAPTER_TERMS = "terms-adapter-"
"""What starts the name of an adapter's card in an export, and of a licence whose name its base has too."""
ADAPTER_CARD = f"{ADAPTER_TERMS}{CARD}"

# A source that is itself an export holds the card of its own source.
_EARLIER_CARD = re.compile(r"README(\.source)+\.md")
# In an auto_map, as in "modeling_x.XModel". A class from another repository has that one's name and -- before it.
_NAMED_CLASS = re.compile(r'"(\w+)\.\w+"')
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(\w*)\s+import\s+([\w, ]*)", re.MULTILINE)


def holds_only_an_adapter(files: Collection[str]) -> bool:
    """Whether these are an adapter's files, with no whole model's weights among them."""
    whole_model = (SINGLE_FILE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
    return ADAPTER_CONFIG in files and not any(file in files for file in whole_model)


def is_vocabulary(file: str) -> bool:
    """Whether a tokenizer can be built from this file."""
    return _is_listed(file, "vocabularies")


def is_for_serving(file: str) -> bool:
    """Whether an engine reads this file: the tokenizer, a chat template, or settings for generation or images."""
    return is_vocabulary(file) or _is_listed(file, "for_serving")


def is_for_people(file: str) -> bool:
    """Whether this file is a model's card, its licence, or other terms. In an export, the source's card is one."""
    if _EARLIER_CARD.fullmatch(file):
        return True
    listed = read_conf("kept_files")["for_people"]
    # A version, as in LICENSE-APACHE-2.0, is no suffix.
    path = Path(re.sub(r"(\.\d+)+$", "", file.lower()))
    if "/" in file or file.startswith(".") or path.suffix not in listed["suffixes"]:
        return False
    return any(fnmatchcase(path.stem, pattern) for pattern in listed["names"])


def name_in_export(file: str) -> str:
    """The name under which an export keeps this file of the source."""
    if file.lower() == CARD.lower():
        return SOURCE_CARD
    if _EARLIER_CARD.fullmatch(file):
        return file.replace(".md", ".source.md")
    return file


def remote_code(files: Collection[str], folder: Path | None) -> list[str]:
    """The Python files among `files` that the model's configs name, and those that they import.

    Without a `folder` to read them in, it is all Python files.
    """
    if folder is None:
        return [file for file in files if file.endswith(".py") and "/" not in file]
    waiting = []
    for file in files:
        if file.endswith("config.json") and (file == CONFIG or is_for_serving(file)):
            # A file that cannot be read names no code. Whatever needs it will say what is wrong with it.
            with suppress(OSError, ValueError, AttributeError):
                auto_map = json.loads((folder / file).read_bytes()).get("auto_map")
                waiting += _NAMED_CLASS.findall(json.dumps(auto_map))
    found = set()
    while waiting:
        file = f"{waiting.pop()}.py"
        if file in files and file not in found:
            found.add(file)
            for module, names in _RELATIVE_IMPORT.findall((folder / file).read_bytes()):
                waiting += (module or names).decode().replace(",", " ").split()
    return sorted(found)


def stamp_of(file: Path) -> tuple[int, int] | None:
    """The size and the date of a file, which change when it is saved again, or None if it is gone."""
    with suppress(FileNotFoundError):
        status = file.stat()
        return status.st_size, status.st_mtime_ns
    return None


def linked_folder(config: dict[str, Any], files: dict[str, Path]) -> Path:
    """A merged model's config and links to its small files, in a temporary folder that ends with the process."""
    return Path(_linked(json.dumps(config, indent=2), tuple(files.items())).name)


@cache
def _linked(config: str, files: tuple[tuple[str, Path], ...]) -> TemporaryDirectory[str]:
    temporary = TemporaryDirectory(prefix="hyperquant-adapter-")
    folder = Path(temporary.name)
    (folder / CONFIG).write_text(config + "\n")
    for name, path in files:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(path)
    return temporary


def _is_listed(file: str, kind: str) -> bool:
    patterns = [pattern for pattern in read_conf("kept_files")[kind] if pattern.count("/") == file.count("/")]
    return not file.startswith(".") and any(fnmatchcase(file.lower(), pattern) for pattern in patterns)
