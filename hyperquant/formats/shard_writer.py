"""Writes safetensors shards behind the job's work, and reads each one back from the disk."""

import json
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import torch
import xxhash

from hyperquant.core.cache import cached_checksum
from hyperquant.core.errors import Problem
from hyperquant.core.files import BYTES_BETWEEN_DROPS, drop_from_page_cache, writing
from hyperquant.formats.findings import FaultyExport
from hyperquant.model.checkpoint import Tensor
from hyperquant.runtime.reader import Values

# safetensors' name for each type, in the order in which it lays tensors out.
_DTYPES = {
    "uint64": "U64", "int64": "I64", "float64": "F64", "complex64": "C64", "float32": "F32", "uint32": "U32",
    "int32": "I32", "bfloat16": "BF16", "float16": "F16", "uint16": "U16", "int16": "I16",
    "float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "int8": "I8", "uint8": "U8", "bool": "BOOL",
}  # fmt: skip
_SHARDS_AT_ONCE = 4


class ShardWriter:
    """Holds at most about `most_bytes` that are not written yet. Leaving it waits for all, and raises their errors."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._threads = ThreadPoolExecutor(_SHARDS_AT_ONCE)
        self._waiting: deque[tuple[Future[None], int]] = deque()
        self.checksums: dict[Path, str] = {}
        """Of each shard that is on the disk."""
        self._handed_in: list[Path] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        # After an error too, what was handed in is finished, so that the next run can go on from it.
        self._threads.shutdown()
        if error is None:
            self._wait_until(-1)

    def write(self, path: Path, values: Values) -> None:
        """Starts to write a shard. The tensors must stay as they are."""
        on_host = {name: value.contiguous().to("cpu", non_blocking=True) for name, value in values.items()}
        for device in {value.device for value in values.values() if not value.is_cpu}:
            torch.cuda.synchronize(device)

        def write() -> None:
            self.checksums[path] = _write_shard(path, on_host)

        self._handed_in.append(path)
        self._waiting.append((self._threads.submit(write), sum(value.nbytes for value in on_host.values())))
        self._wait_until(self._most_bytes)

    def then(self, call: Callable[[dict[Path, str]], None]) -> None:
        """Has `call` given the checksums of the shards that were handed in before it, once those are on the disk."""
        before, paths = [future for future, _ in self._waiting], list(self._handed_in)

        def call_in_turn() -> None:
            for future in before:
                future.result()
            call({path: self.checksums[path] for path in paths})

        self._waiting.append((self._threads.submit(call_in_turn), 0))

    def _wait_until(self, most_bytes: int) -> None:
        waiting = self._waiting
        while waiting and (waiting[0][0].done() or sum(size for _, size in waiting) > most_bytes):
            waiting.popleft()[0].result()


def headers_of(values: Mapping[str, torch.Tensor]) -> dict[str, Tensor]:
    """Returns what a shard's header says of these tensors."""
    return {
        name: Tensor(_DTYPES[str(value.dtype).removeprefix("torch.")], tuple(value.shape))
        for name, value in values.items()
    }


def require_on_disk(path: Path, checksum: str) -> None:
    """Raises FaultyExport unless the shard has the checksum of the tensors that were checked."""
    if cached_checksum(path, from_the_disk=True) != checksum:
        message = "The disk holds other bytes than those that were checked and written."
        raise FaultyExport(Problem(path.name, message, "Check the disk, and quantize the model again."))


def _write_shard(path: Path, values: Values) -> str:
    """Writes the bytes that safetensors would, and returns their checksum. Its own writer cannot hash as it goes."""
    headers = headers_of(values)
    order = list(_DTYPES.values())
    names = sorted(values, key=lambda name: (order.index(headers[name].dtype), name))
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name in names:
        header = headers[name]
        entries[name] = {"dtype": header.dtype, "shape": header.shape, "data_offsets": [start, start + header.bytes]}
        start += header.bytes
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)

    hasher = xxhash.xxh3_128()
    # A tensor of one element counts as contiguous whatever its stride, and could not be viewed as bytes.
    flat = [values[name].detach().as_strided([values[name].numel()], [1]) for name in names]
    tensors: list[Any] = [value.view(torch.uint8).numpy().data for value in flat]
    with writing(path) as partial, partial.open("wb") as file:
        for data in (len(text).to_bytes(8, "little"), text, *tensors):
            for start in range(0, len(data), BYTES_BETWEEN_DROPS):
                chunk = data[start : start + BYTES_BETWEEN_DROPS]
                hasher.update(chunk)
                file.write(chunk)
                # Else the export would fill the page cache, and push out the source's next files.
                if file.tell() % BYTES_BETWEEN_DROPS < len(chunk):
                    drop_from_page_cache(file)
    require_on_disk(path, hasher.hexdigest())
    return hasher.hexdigest()
