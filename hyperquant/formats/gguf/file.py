"""Reads a GGUF file, and describes a 16-bit one under the names that transformers would give its tensors."""

import re
from pathlib import Path
from typing import Any

from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError, first_line
from hyperquant.formats.gguf.layout import EMBEDDING, HEAD
from hyperquant.formats.summary import Summary, in_groups
from hyperquant.model.checkpoint import FLOATS, Checkpoint, Tensor
from hyperquant.model.names import usual_module, usual_name

_LONGEST_LIST_SHOWN = 16


def open_gguf(path: Path) -> Any:
    """The gguf package's reader of this file. Raises RequestError if it is none."""
    import gguf

    try:
        return gguf.GGUFReader(path)
    except (OSError, ValueError, IndexError, KeyError) as error:
        message = f"It cannot be read as GGUF: {first_line(error)}."
        raise RequestError(Problem(str(path), message, "Check the path, or download the file again.")) from error


def read_gguf(path: Path) -> Checkpoint:
    """The facts of a source that is an unquantized GGUF file."""
    reader = open_gguf(path)
    if (_field(reader, "split.count") or 1) > 1:
        raise RequestError(Problem(str(path), "It is one part of several.", "Join them with llama-gguf-split --merge."))
    if any(tensor.tensor_type.name not in FLOATS for tensor in reader.tensors):
        raise RequestError(Problem("model", f"{path} is already quantized.", "Start from an F16 or BF16 file."))

    architecture = _field(reader, "general.architecture")
    config = {"model_type": architecture}
    for key, name in read_conf("gguf")["settings"].items():
        value = _field(reader, f"{architecture}.{key}")
        # A hybrid lists some of them block by block.
        config[name] = max(value) if isinstance(value, list) else value

    tensors = {}
    for tensor in reader.tensors:
        shape = _shape(tensor)
        names = _names_in_transformers(tensor.name, shape)
        if len(names) > 1:
            shape = shape[1:]
        tensors.update(dict.fromkeys(names, Tensor(tensor.tensor_type.name, shape, path.name)))
        if tensor.name == EMBEDDING:
            config["vocab_size"] = shape[0]
    return Checkpoint(str(path), config, tensors, (path.name,), folder=path.parent, file_format="gguf")


def summarize(path: Path) -> Summary:
    """Describes any GGUF file from its header."""
    import gguf

    reader = open_gguf(path)
    metadata: dict[str, Any] = {}
    for key, field in reader.fields.items():
        if len(field.data) > _LONGEST_LIST_SHOWN:
            metadata[key] = f"{len(field.data):,} items"
        else:
            metadata[key] = field.contents()
    architecture = metadata.get("general.architecture")
    vocabulary_size = metadata.get(f"{architecture}.vocab_size")
    if vocabulary_size is None and "tokenizer.ggml.tokens" in reader.fields:
        vocabulary_size = len(reader.fields["tokenizer.ggml.tokens"].data)

    tensors = [(tensor.name, tensor.tensor_type.name, _shape(tensor), int(tensor.n_bytes)) for tensor in reader.tensors]
    parameters = sum(int(tensor.n_elements) for tensor in reader.tensors)
    tensor_bytes = sum(int(tensor.n_bytes) for tensor in reader.tensors)
    quantization = ", ".join(dict.fromkeys(tensor.tensor_type.name for tensor in reader.tensors))
    for file_type in gguf.LlamaFileType:
        if file_type.value == metadata.get("general.file_type"):
            quantization = file_type.name.removeprefix("MOSTLY_").removeprefix("ALL_")

    return Summary(
        name=str(path),
        format="gguf",
        architecture=architecture,
        parameters=parameters,
        layers=metadata.get(f"{architecture}.block_count"),
        context=metadata.get(f"{architecture}.context_length"),
        embedding_size=metadata.get(f"{architecture}.embedding_length"),
        vocabulary_size=vocabulary_size,
        quantization=quantization,
        bits_per_weight=round(8 * tensor_bytes / (parameters or 1), 2),
        size_bytes=path.stat().st_size,
        metadata=metadata,
        tensors=in_groups(tensors),
    )


def _field(reader: Any, key: str) -> Any:
    if key not in reader.fields:
        return None
    return reader.fields[key].contents()


def _shape(tensor: Any) -> tuple[int, ...]:
    """GGUF lists the fastest axis first."""
    return tuple(map(int, tensor.shape[::-1]))


def _names_in_transformers(name: str, shape: tuple[int, ...]) -> list[str]:
    """One name or, for a tensor of all experts, one for each."""
    if name == EMBEDDING:
        return [f"{usual_module('embedding')}.weight"]
    if name == HEAD:
        return [f"{usual_module('head')}.weight"]
    match = re.fullmatch(r"blk\.(\d+)\.(\w+)\.weight", name)
    if match:
        for role, projections in read_conf("gguf")["layers"].items():
            for projection, known in projections.items():
                if match[2] in known["tensors"]:
                    count = shape[0] if role == "experts" else 1
                    return [f"{usual_name(int(match[1]), role, projection, n)}.weight" for n in range(count)]
    return [re.sub(r"^blk\.", f"{usual_module('blocks')}.", name)]
