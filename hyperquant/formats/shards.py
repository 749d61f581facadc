"""What formats have in common that are a folder of safetensors shards, one for each block, as transformers reads."""

import json
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save, save_file

from hyperquant.core.files import remove_hidden_files, write_whole, writing
from hyperquant.formats.exporter import Exporter, Step
from hyperquant.formats.kept_files import copy_files
from hyperquant.formats.local_paths import without_paths
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.files import CONFIG, INDEX
from hyperquant.model.folder import read_folder, read_header
from hyperquant.quantize.executor import Executor, RoundWeights
from hyperquant.quantize.quantized import QuantizedBlock
from hyperquant.runtime.reader import Values
from hyperquant.runtime.reload import Decoder, Reloaded
from hyperquant.text.tokens import Sample


class ShardExporter(Exporter):
    """Writes what the executor yields. A subclass says how that is declared in config.json, decoded and verified."""

    can_verify_later = True
    round_weights: RoundWeights | None = None
    """Set this for schemes that Quark lacks."""

    @abstractmethod
    def quantization_config(self, executor: Executor) -> dict[str, Any]:
        """What goes under that key in config.json."""

    @abstractmethod
    def decoder(self, export: Checkpoint) -> Decoder:
        """What turns this export's tensors back into weights."""

    def tensors_of(self, block: QuantizedBlock) -> Values:
        """What goes into the block's shard, by name. By default, that is laid out as Quark would store it."""
        return block.tensors()

    def algorithm_configs(self, executor: Executor) -> list[Any]:
        """For each of the executor's algorithms that verification must allow for, Quark's config of the closest."""
        configs = []
        for algorithm in executor.algorithms:
            config = algorithm.quark_config()
            if config is not None:
                configs.append(config)
        return configs

    def write(self, batches: list[list[Sample]], folder: Path) -> None:
        progress = self.context.progress
        blocks = len(self.plan.anatomy.blocks)
        shards = [f"model-{number:05}-of-{blocks + 1:05}.safetensors" for number in range(1, blocks + 2)]
        progress.current_stage = "Quantizing"
        executor = Executor(self.plan, batches, self.context, folder, self.round_weights)
        if not self.context.workers.is_first:
            deque(executor.blocks(), maxlen=0)
            return
        with progress.stage("Quantizing", len(shards)) as step:
            if executor.first_block:
                progress.say(f"Going on from an earlier run, which finished {executor.first_block} of {blocks} blocks.")
            for _ in range(executor.first_block):
                step()
            folder.mkdir(exist_ok=True)
            for block in executor.blocks():
                _write_shard(folder / shards[block.number], self.tensors_of(block))
                del block  # The next one needs its memory.
                step()
            self._write_config(folder, self.quantization_config(executor))
            _write_index(folder, shards)
            copy_files(self.plan.source, self.plan.source.auxiliary_files, folder)
            remove_hidden_files(folder)
        executor.report()

    def logits(self, folder: Path, samples: list[Sample], step: Step) -> Iterator[torch.Tensor]:
        return self._reload(folder).logits(samples, step)

    def whole_model(self, folder: Path) -> Any:
        return self._reload(folder).whole(self.context.devices)

    def _reload(self, folder: Path) -> Reloaded:
        export = read_folder(folder)
        return Reloaded.of(export, self.decoder(export), self.plan, self.context)

    def _write_config(self, folder: Path, quantization_config: dict[str, Any]) -> None:
        config = without_paths(self.plan.source.config)
        config["quantization_config"] = quantization_config
        if self.plan.unties_head:
            for part in (config, config.get("text_config", {})):
                part["tie_word_embeddings"] = False
        _write_json(folder / CONFIG, config)


def _write_shard(path: Path, values: Values) -> None:
    tensors = {name: value.cpu().contiguous() for name, value in values.items()}
    with writing(path) as partial:
        try:
            save_file(tensors, partial, {"format": "pt"})
        except SafetensorError:
            # That error has no number by which to tell a full disk, and Python's own has.
            partial.write_bytes(save(tensors, {"format": "pt"}))
        # safetensors makes files that only their owner can read, and the server is often another user.
        # A bucket has no such modes, and refuses to change them.
        with suppress(OSError):
            partial.chmod(path.parent.stat().st_mode & 0o666)


def _write_index(folder: Path, shards: list[str]) -> None:
    # Some of the shards may be an earlier process's work.
    tensors = {}
    for shard in shards:
        tensors.update(read_header(folder, shard))
    index = {
        "metadata": {"total_size": sum(tensor.bytes for tensor in tensors.values())},
        "weight_map": {name: tensors[name].file for name in sorted(tensors)},
    }
    _write_json(folder / INDEX, index)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_whole(path, json.dumps(content, indent=2) + "\n")
