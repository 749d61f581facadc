"""Reads a checkpoint's facts from a folder."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from hyperquant.core.errors import Problem, RequestError, first_line
from hyperquant.model.checkpoint import CONFIG, INDEX, SINGLE_FILE, Checkpoint, Tensor

_COPY_AGAIN = "Download or copy the model again."


def read_folder(folder: Path) -> Checkpoint:
    checkpoint, damage = survey(folder)
    if damage:
        raise RequestError(*damage)
    return checkpoint


def survey(folder: Path) -> tuple[Checkpoint, list[Problem]]:
    """All that can be read, and a problem for each weight file that is missing or damaged."""
    if not (folder / CONFIG).is_file():
        fix = "Name the folder that holds config.json and the .safetensors files."
        raise RequestError(Problem(str(folder), "It has no config.json.", fix))
    found = [*folder.glob("*"), *folder.glob("*/*")]
    files = tuple(sorted(path.relative_to(folder).as_posix() for path in found if path.is_file()))
    listed = read_json(folder / INDEX).get("weight_map") if INDEX in files else {}
    if not isinstance(listed, dict) or not all(isinstance(file, str) for file in listed.values()):
        raise RequestError(Problem(str(folder / INDEX), "It has no weight_map of names to files.", _COPY_AGAIN))

    tensors: dict[str, Tensor] = {}
    damage = []
    for file in sorted(set(listed.values())) or [SINGLE_FILE]:
        if file not in files:
            shard_is_missing = Problem(file, "The index lists this shard, but it is missing.", _COPY_AGAIN)
            damage.append(shard_is_missing if listed else no_weights(str(folder)))
            continue
        try:
            header = read_header(folder, file)
        except (SafetensorError, OSError) as error:
            damage.append(Problem(file, f"It is truncated or damaged ({first_line(error)}).", _COPY_AGAIN))
            continue
        tensors |= header
        damage += [
            Problem(name, f"The index lists this tensor, but it is missing from {file}.", _COPY_AGAIN)
            for name, home in listed.items()
            if home == file and name not in header
        ]
    return Checkpoint(str(folder), read_json(folder / CONFIG), tensors, files, folder=folder), damage


def no_weights(model: str) -> Problem:
    fix = "If its weights are in another format, load it with transformers and call save_pretrained."
    return Problem(model, f"It has neither {SINGLE_FILE} nor {INDEX}.", fix)


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise RequestError(Problem(str(path), f"It cannot be read: {first_line(error)}.", _COPY_AGAIN)) from error
    if not isinstance(data, dict):
        raise RequestError(Problem(str(path), "It is not a JSON object.", _COPY_AGAIN))
    return data


def read_header(folder: Path, file: str) -> dict[str, Tensor]:
    with safe_open(folder / file, framework="numpy") as opened:
        slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
        return {name: Tensor(s.get_dtype(), tuple(s.get_shape()), file) for name, s in slices.items()}
