"""Reads a GGUF file, and describes a 16-bit one under the names that transformers would give its tensors."""

import re
from pathlib import Path
from typing import Any

from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError, first_line
from hyperquant.model.checkpoint import FLOATS, Checkpoint, Tensor

_ENDS = {"token_embd.weight": "model.embed_tokens.weight", "output.weight": "lm_head.weight"}


def open_gguf(path: Path) -> Any:
    import gguf

    try:
        return gguf.GGUFReader(path)
    except (OSError, ValueError, IndexError, KeyError) as error:
        message = f"It cannot be read as GGUF: {first_line(error)}."
        raise RequestError(Problem(str(path), message, "Check the path, or download the file again.")) from error


def read_gguf(path: Path) -> Checkpoint:
    reader = open_gguf(path)

    def field(key: str) -> Any:
        return reader.fields[key].contents() if key in reader.fields else None

    if (field("split.count") or 1) > 1:
        raise RequestError(Problem(str(path), "It is one part of several.", "Join them with llama-gguf-split --merge."))
    if any(tensor.tensor_type.name not in FLOATS for tensor in reader.tensors):
        raise RequestError(Problem("model", f"{path} is already quantized.", "Start from an F16 or BF16 file."))
    architecture = field("general.architecture")
    config = {name: field(f"{architecture}.{key}") for key, name in read_conf("gguf")["settings"].items()}
    # A hybrid lists some of them block by block.
    config = {name: max(value) if isinstance(value, list) else value for name, value in config.items()}
    tensors: dict[str, Tensor] = {}
    for tensor in reader.tensors:
        shape = tuple(map(int, tensor.shape[::-1]))
        names = _names_in_transformers(tensor.name, shape)
        tensors |= dict.fromkeys(names, Tensor(tensor.tensor_type.name, shape[len(names) > 1 :], path.name))
    embedding = tensors.get(_ENDS["token_embd.weight"])
    config |= {"model_type": architecture, "vocab_size": embedding and embedding.shape[0]}
    return Checkpoint(str(path), config, tensors, (path.name,), folder=path.parent)


def _names_in_transformers(name: str, shape: tuple[int, ...]) -> list[str]:
    if not (match := re.fullmatch(r"blk\.(\d+)\.(\w+?)(_exps)?\.weight", name)):
        return [_ENDS.get(name) or re.sub(r"^blk\.", "model.layers.", name)]
    modules = read_conf("gguf")["modules"]
    module = next((module for module, known in modules.items() if match[2] in known["tensors"]), match[2])
    paths = [module.replace("mlp.", f"mlp.experts.{n}.") for n in range(shape[0])] if match[3] else [module]
    return [f"model.layers.{match[1]}.{path}.weight" for path in paths]
