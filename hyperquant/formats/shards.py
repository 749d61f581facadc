"""Writes an export: a shard for each block, the index, the config, and the source's other files."""

import json
import shutil
from collections.abc import Iterable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from hyperquant.core.files import flush, write_whole
from hyperquant.model.checkpoint import CONFIG, INDEX, Checkpoint, name_in_export
from hyperquant.model.folder import read_header
from hyperquant.planning.plan import Plan


class Writer:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._folder = plan, folder
        count = len(plan.anatomy.blocks) + 1
        self._shards = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
        folder.mkdir(exist_ok=True)

    def write_shard(self, index: int, tensors: Mapping[str, torch.Tensor]) -> None:
        path = self._folder / self._shards[index]
        save_file({name: value.cpu().contiguous() for name, value in tensors.items()}, path, {"format": "pt"})
        # safetensors makes files that only their owner can read, and the server is often another user.
        path.chmod(self._folder.stat().st_mode & 0o666)
        flush(path)

    def finish(self, quantization_config: dict[str, Any]) -> None:
        source = self._plan.source
        config = deepcopy(source.config) | {"quantization_config": quantization_config}
        if self._plan.unties_head:
            for part in (config, config.get("text_config", {})):
                part["tie_word_embeddings"] = False
        # Some of the shards may be an earlier process's work.
        tensors = {name: tensor for shard in self._shards for name, tensor in read_header(self._folder, shard).items()}
        index = {
            "metadata": {"total_size": sum(tensor.bytes for tensor in tensors.values())},
            "weight_map": {name: tensors[name].file for name in sorted(tensors)},
        }
        for name, content in ((CONFIG, config), (INDEX, index)):
            write_whole(self._folder / name, json.dumps(content, indent=2) + "\n")
        # A kill in the middle of a write leaves a hidden temporary file.
        for stray in self._folder.glob(".*"):
            stray.unlink()
        copy_files(source, source.auxiliary_files, self._folder)


def copy_files(source: Checkpoint, files: Iterable[str], export: Path) -> None:
    for file in files:
        (export / file).parent.mkdir(exist_ok=True)
        flush(shutil.copyfile(source.path(file), export / name_in_export(file)))
