"""Finds llama.cpp's programs, and calls them."""

import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from platformdirs import user_data_path

from hyperquant.config.schema import Request
from hyperquant.core.errors import Problem, RequestError, RunError, some
from hyperquant.core.locations import absolute
from hyperquant.core.programs import run_program
from hyperquant.formats.gguf.file import open_gguf
from hyperquant.model.checkpoint import Checkpoint

CONVERTER = "convert_hf_to_gguf.py"
PROGRAMS = ("llama-quantize", "llama-imatrix", "llama-tokenize", "llama-results", "llama-server")
_NEWER = "If the model or the type is new, name a newer llama.cpp with llamacpp_dir=."


def setup_folder() -> Path:
    return user_data_path("hyperquant") / "llama.cpp"


def locate(name: str, named_folder: str | None = None) -> Path | None:
    """Only in the folder that the user names; or else in the one that `setup` makes, and then on PATH."""
    root = absolute(named_folder) if named_folder else setup_folder()
    folders = [root, root / "bin", root / "build/bin", root / "converter"]
    folders += [] if named_folder else list(map(Path, os.get_exec_path()))
    return next((folder / name for folder in folders if os.path.isfile(folder / name)), None)  # noqa: PTH113


class LlamaCpp:
    def __init__(self, request: Request) -> None:
        self._folder = request.llamacpp_dir
        self._on_cpu = ["--gpu-layers", 0] if request.recipe.device == "cpu" else []

    def find(self, *names: str) -> Path:
        """The first of them, if all are there."""
        found = {name: locate(name, self._folder) for name in names}
        if missing := [name for name, path in found.items() if path is None]:
            place = f"in {absolute(self._folder)}" if self._folder else "on this machine"
            fix = "Run `hyperquant setup llamacpp`, or name a built checkout of llama.cpp with llamacpp_dir=DIR."
            raise RequestError(Problem("llama.cpp", f"GGUF needs {some(missing, 6)}, not found {place}.", fix))
        return Path(str(found[names[0]])).absolute()

    def require_all(self, converts: bool) -> None:
        self.find(*PROGRAMS, *[CONVERTER] * converts)

    def in_16_bits(self, source: Checkpoint, target: Path) -> Path:
        """The source as GGUF, with its weights as they are."""
        if source.is_gguf:
            return Path(source.name)
        words = [sys.executable, self.find(CONVERTER), source.folder, "--outtype", source.dtype.lower()]
        words += ["--outfile", target, f"--model-name={Path(source.name).name}"]
        run_program("llama.cpp's converter", words, _NEWER)
        return target

    def measure_importance(self, model: Path, text: str, context: int, target: Path) -> None:
        (file := target.with_suffix(".txt")).write_text(text, encoding="utf-8")
        # One sequence at a time keeps the memory low, and the text is not to be read for escapes.
        words = ["--ctx-size", context, "--batch-size", context, "--parse-special", "--no-ppl", "--no-escape"]
        # The export records the text's and the matrix's paths, and may be published, so both are relative.
        words += ["--file", file.name, "--output", target, *self._on_cpu]
        self._run("llama-imatrix", "--model", model, *words, cwd=target.parent)

    def quantize(self, model: Path, target: Path, kind: str, importance: Path | None, types: Mapping[str, str]) -> None:
        words: list[object] = ["--imatrix", importance.name] if importance else []
        ends = {"token_embd.weight": "--token-embedding-type", "output.weight": "--output-tensor-type"}
        for name, wanted in types.items():
            words += [ends[name], wanted] if name in ends else ["--tensor-type", f"^{re.escape(name)}$={wanted}"]
        self._run("llama-quantize", *words, model, target, kind, cwd=importance and importance.parent)

    def tokenize(self, model: Path, text: str, parse_special: bool = False) -> list[int]:
        with TemporaryDirectory() as folder:
            (file := Path(folder, "text")).write_bytes(text.encode())
            words = ["--ids", "--no-escape", "--log-disable", *["--no-parse-special"] * (not parse_special)]
            printed = self._run("llama-tokenize", "--model", model, "--file", file, *words)
        if not (ids := re.search(r"^\[[\d, ]*\]$", printed, re.MULTILINE)):
            raise RunError(Problem("llama-tokenize", "It printed no token ids.", _NEWER))
        return list(json.loads(ids[0]))

    def predict(self, model: Path, text: str, tokens: int) -> tuple[list[int], Any]:
        """The text's tokens, and an array of the logits after each of them."""
        with TemporaryDirectory() as folder:
            (file := Path(folder, "text")).write_bytes(text.encode())
            words = ["--ctx-size", tokens + 1, "--batch-size", tokens + 1, "--no-escape", *self._on_cpu]
            self._run("llama-results", "--model", model, "--binary-file", file, "--output", f"{file}.gguf", *words)
            results = {tensor.name: tensor.data.copy() for tensor in open_gguf(Path(f"{file}.gguf")).tensors}
        return results["tokens"].tolist(), results["logits"].reshape(len(results["tokens"]), -1)

    def _run(self, name: str, *words: object, cwd: Path | None = None) -> str:
        return run_program(name, [self.find(name), *words], _NEWER, cwd=cwd)
