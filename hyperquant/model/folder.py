"""Reads a checkpoint's facts from a folder."""

import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from hyperquant.core.errors import Problem, RequestError, first_line, shorten
from hyperquant.core.run_files import MODEL, RECIPE, RESULT
from hyperquant.model.checkpoint import Checkpoint, Tensor
from hyperquant.model.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    INDEX,
    MODELOPT_CONFIG,
    PICKLED_ADAPTER,
    SINGLE_FILE,
    holds_only_an_adapter,
    is_for_people,
    is_for_serving,
    stamp_of,
)
from hyperquant.model.names import of_any_model

_OF_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_COPY_AGAIN = "Download or copy the model again."
_RESTORE_THE_CONFIG = "Correct it, or restore the config that came with these weights."


def read_model_or_adapter(folder: Path) -> Checkpoint:
    """Like read_folder, but the folder may hold an adapter instead."""
    if not (folder / ADAPTER_CONFIG).is_file() or not holds_only_an_adapter(files := _list_files(folder)):
        return read_folder(folder)
    stamps = {file: stamp_of(folder / file) for file in files}
    tensors = read_adapter_header(folder, adapter_weights(str(folder), files))
    return Checkpoint(str(folder), read_json(folder / ADAPTER_CONFIG), tensors, files, folder=folder, stamps=stamps)


def lone_config(path: Path) -> Path | None:
    """Return the config that `path` is, or that it holds without any weights beside it."""
    if os.path.isfile(path) and path.suffix.lower() == ".json":  # noqa: PTH113 (Path.is_file raises on an overlong name)
        return path
    if os.path.isfile(path / CONFIG) and not any(file.suffix in _OF_WEIGHTS for file in path.iterdir()):  # noqa: PTH113
        return path / CONFIG
    return None


def adapter_weights(adapter: str, files: Collection[str]) -> str:
    """Return the one of an adapter's files that holds its tensors, or raise RequestError."""
    for file in ADAPTER_WEIGHTS:
        if file in files:
            return file
    raise RequestError(Problem(adapter, f"It has an {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS[0]}.", _COPY_AGAIN))


def read_adapter_header(folder: Path, file: str) -> dict[str, Tensor]:
    """Like read_header, for either kind of an adapter's file. Raises RequestError if it is damaged."""
    from hyperquant.model.pickled import read_pickled_header

    try:
        if file == PICKLED_ADAPTER:
            return read_pickled_header(folder, file)
        return read_header(folder, file)
    except (SafetensorError, OSError, ValueError) as error:
        message = f"It is damaged, or is not a file of tensors ({first_line(error)})."
        raise RequestError(Problem(str(folder / file), message, _COPY_AGAIN)) from error


def read_folder(folder: Path) -> Checkpoint:
    """Return the facts of the checkpoint in `folder`, or raise RequestError if it is damaged."""
    checkpoint, damage = survey(folder)
    if damage:
        raise RequestError(*damage)
    return checkpoint


def survey(folder: Path) -> tuple[Checkpoint, list[Problem]]:
    """Return all that can be read from `folder`, and a problem for each missing or damaged shard or tensor."""
    if not (folder / CONFIG).is_file():
        if (folder / ADAPTER_CONFIG).is_file():
            fix = "Name a whole model here. To quantize an adapter, give it a folder without other weights."
            raise RequestError(Problem(str(folder), "It is a LoRA adapter, and no whole model.", fix))
        if (folder / RESULT).is_file():
            fix = f"The model that it made is in {folder / MODEL}. To repeat the run, use recipe={folder / RECIPE}."
            raise RequestError(Problem(str(folder), "It is a run's folder, and no model.", fix))
        fix = "Name the folder that holds config.json and the .safetensors files."
        raise RequestError(Problem(str(folder), "It has no config.json.", fix))
    files = _list_files(folder)
    stamps = {file: stamp_of(folder / file) for file in files}
    listed_in = {}
    # transformers takes the single file first, so an index beside it is what an earlier save left.
    if INDEX in files and SINGLE_FILE not in files:
        listed_in = _read_index(folder / INDEX)

    tensors: dict[str, Tensor] = {}
    damage = []
    for shard in sorted(listed_in) or [SINGLE_FILE]:
        if shard not in files:
            missing = Problem(shard, "The index lists this shard, but it is missing.", _COPY_AGAIN)
            damage.append(missing if listed_in else no_weights(str(folder)))
            continue
        try:
            header = read_header(folder, shard)
        except (SafetensorError, OSError) as error:
            damage.append(Problem(shard, f"It is truncated or damaged ({first_line(error)}).", _COPY_AGAIN))
            continue
        tensors.update(header)
        for name in listed_in.get(shard, ()):
            if name not in header:
                message = f"The index lists this tensor, but it is missing from {shard}."
                damage.append(Problem(name, message, _COPY_AGAIN))
    config = read_model_config(folder / CONFIG)
    return Checkpoint(str(folder), config, tensors, files, folder=folder, stamps=stamps), damage


def no_weights(model: str) -> Problem:
    """Return the problem to report for a model that has no safetensors files."""
    fix = "If its weights are in another format, load it with transformers and call save_pretrained."
    return Problem(model, f"It has neither {SINGLE_FILE} nor {INDEX}.", fix)


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in one of a model's JSON files, or raise RequestError if it holds none."""
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise RequestError(Problem(str(path), f"It cannot be read: {first_line(error)}.", _COPY_AGAIN)) from error
    if not isinstance(data, dict):
        raise RequestError(Problem(str(path), "It is not a JSON object.", _COPY_AGAIN))
    return data


def read_model_config(path: Path) -> dict[str, Any]:
    """Return a model's config.json, or raise RequestError if a value that a plan reckons with cannot be right."""
    config = read_json(path)
    if problems := list(_config_problems(config, f"{CONFIG}: ")):
        raise RequestError(*problems)

    # Model-Optimizer's older releases declare their quantization only in a file beside it.
    if not config.get("quantization_config") and path.with_name(MODELOPT_CONFIG).is_file():
        config["quantization_config"] = read_json(path.with_name(MODELOPT_CONFIG)) | {"quant_method": "modelopt"}
    return config


def _config_problems(config: dict[str, Any], place: str) -> Iterator[Problem]:
    kinds = {"text_config": dict, "auto_map": dict, "architectures": list, "layer_types": list, "model_type": str}
    for key, value in config.items():
        most = of_any_model("largest_sizes").get(key)
        if value is None:
            continue
        if most and not (type(value) is int and 0 <= value <= most):
            message = f"It is {shorten(json.dumps(value))}, and must be a whole number of up to {most:,}."
            yield Problem(place + key, message, _RESTORE_THE_CONFIG)
        elif not isinstance(value, kinds.get(key, object)):
            yield Problem(place + key, f"It cannot be {shorten(json.dumps(value))}.", _RESTORE_THE_CONFIG)
        elif key == "text_config":
            yield from _config_problems(config[key], f"{place}{key}.")


def read_header(folder: Path, file: str) -> dict[str, Tensor]:
    """Return the dtype and shape of each tensor in a safetensors file, by name and in stored order."""
    tensors = {}
    with safe_open(folder / file, framework="numpy") as opened:
        for name in opened.offset_keys():
            stored = opened.get_slice(name)
            tensors[name] = Tensor(stored.get_dtype(), tuple(stored.get_shape()), file)
    return tensors


def _list_files(folder: Path) -> tuple[str, ...]:
    """Return the relative paths of the files in `folder` and one level below it.

    Raises RequestError if a file that an export would keep is a link to nothing.
    """
    files = []
    for path in [*folder.glob("*"), *folder.glob("*/*")]:
        name = path.relative_to(folder).as_posix()
        if path.is_file():
            files.append(name)
        elif not path.exists() and _is_kept(name):
            raise RequestError(Problem(str(path), f"It is a link to {path.readlink()}, which is gone.", _COPY_AGAIN))
    return tuple(sorted(files))


def _is_kept(name: str) -> bool:
    is_code = name.endswith(".py") and "/" not in name
    return is_for_serving(name) or is_for_people(name) or is_code or name == "additional_chat_templates"


def _read_index(index: Path) -> dict[str, list[str]]:
    """Return the tensors that the index lists in each shard."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise RequestError(Problem(str(index), "It has no weight_map of names to files.", _COPY_AGAIN))
    listed_in = defaultdict(list)
    for name, shard in weight_map.items():
        listed_in[shard].append(name)
    return listed_in
