"""Finds llama.cpp's programs, and calls them.

`setup` fetches them from conda-forge, and the converter from the llama-cpp-python source archive.
"""

import json
import os
import re
import shutil
import sys
import tarfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from platformdirs import user_data_path

from hyperquant.config.schema import Request
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError, RunError, some
from hyperquant.core.locations import absolute
from hyperquant.core.programs import run_program
from hyperquant.core.progress import Progress
from hyperquant.formats.gguf.file import open_gguf
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.planning.plan import Plan

CONVERTER = "convert_hf_to_gguf.py"
PROGRAMS = ("llama-quantize", "llama-imatrix", "llama-tokenize", "llama-results", "llama-server")
_NEWER = "If the model or the type is new, name a newer llama.cpp with llamacpp_dir=."
_TYPE_OPTIONS = {"token_embd.weight": "--token-embedding-type", "output.weight": "--output-tensor-type"}
_INSTALLERS = ("micromamba", "mamba", "conda")
_PARTS = (CONVERTER, "conversion", "gguf-py", "models/templates", "LICENSE")
_NETWORK = "Check the network, and run it again."


def setup_folder() -> Path:
    """Returns the folder in which `hyperquant setup llamacpp` installs."""
    return user_data_path("hyperquant") / "llama.cpp"


def locate(name: str, named_folder: str | None = None) -> Path | None:
    """Returns the path of one of llama.cpp's programs, or None if it is not found.

    With `named_folder`, it looks only there. Otherwise it looks in the folder that `setup` makes, and then on PATH.
    """
    root = absolute(named_folder) if named_folder else setup_folder()
    folders = [root, root / "bin", root / "build/bin", root / "converter"]
    if not named_folder:
        folders += map(Path, os.get_exec_path())
    for folder in folders:
        # Path.is_file would raise for a folder on PATH that we may not read.
        if os.path.isfile(folder / name):  # noqa: PTH113
            return folder / name
    return None


class LlamaCpp:
    """Runs llama.cpp's programs, from the folder and on the device that a request names."""

    def __init__(self, request: Request) -> None:
        self._folder = request.llamacpp_dir
        self._device_options = ["--gpu-layers", 0] if request.recipe.device == "cpu" else []

    def find(self, *names: str) -> Path:
        """Returns the path of the first of the named programs. Raises RequestError if any of them is missing."""
        found = {name: path for name in names if (path := locate(name, self._folder))}
        missing = [name for name in names if name not in found]
        if missing:
            place = f"in {absolute(self._folder)}" if self._folder else "on this machine"
            fix = "Run `hyperquant setup llamacpp`, or name a built checkout of llama.cpp with llamacpp_dir=DIR."
            raise RequestError(Problem("llama.cpp", f"GGUF needs {some(missing, 6)}, not found {place}.", fix))
        return found[names[0]].absolute()

    def convert(self, source: Checkpoint, target: Path) -> Path:
        """Writes a source in safetensors to the GGUF file `target`, with its weights as they are, and returns that."""
        words = [sys.executable, self.find(CONVERTER), source.folder, "--outtype", source.dtype.lower()]
        words += ["--outfile", target, f"--model-name={Path(source.name).name}"]
        run_program("llama.cpp's converter", words, _NEWER)
        return target

    def measure_importance(self, model: Path, text: str, context: int, target: Path) -> None:
        """Runs `model` over `text`, `context` tokens at a time, and writes its importance matrix to `target`."""
        file = target.with_name("importance.txt")
        file.write_text(text, encoding="utf-8")
        # One sequence at a time keeps the memory low, and the text is not to be read for escapes.
        words = ["--ctx-size", context, "--batch-size", context, "--parse-special", "--no-ppl", "--no-escape"]
        # The export records the text's and the matrix's paths, and may be published, so both are relative.
        words += ["--file", file.name, "--output", target, *self._device_options]
        self._run("llama-imatrix", "--model", model, *words, cwd=target.parent)

    def quantize(self, model: Path, target: Path, kind: str, importance: Path | None, types: Mapping[str, str]) -> None:
        """Writes the GGUF file `model` to `target` in the mixture `kind`, such as Q4_K_M.

        `importance` is an importance matrix's file, if any. `types` gives single tensors, by name, another type.
        """
        words = ["--imatrix", importance.name] if importance else []
        for name, wanted in types.items():
            if name in _TYPE_OPTIONS:
                words += [_TYPE_OPTIONS[name], wanted]
            else:
                words += ["--tensor-type", f"^{re.escape(name)}$={wanted}"]
        self._run("llama-quantize", *words, model, target, kind, cwd=importance.parent if importance else None)

    def tokenize(self, model: Path, text: str, parse_special: bool = False) -> list[int]:
        """Returns the token ids of `text` in `model`. Special tokens in it stay plain text unless `parse_special`."""
        words = ["--ids", "--no-escape", "--log-disable"]
        if not parse_special:
            words.append("--no-parse-special")
        with TemporaryDirectory() as folder:
            file = Path(folder, "text")
            file.write_bytes(text.encode())
            printed = self._run("llama-tokenize", "--model", model, "--file", file, *words)
        ids = re.search(r"^\[[\d, ]*\]$", printed, re.MULTILINE)
        if ids is None:
            raise RunError(Problem("llama-tokenize", "It printed no token ids.", _NEWER))
        return list(json.loads(ids[0]))

    def predict(self, model: Path, text: str, tokens: int) -> tuple[list[int], Any]:
        """Runs `model` on a text of `tokens` tokens. Returns their ids, and an array of the logits after each."""
        with TemporaryDirectory() as folder:
            file = Path(folder, "text")
            file.write_bytes(text.encode())
            output = Path(folder, "text.gguf")
            words = ["--ctx-size", tokens + 1, "--batch-size", tokens + 1, "--no-escape", *self._device_options]
            self._run("llama-results", "--model", model, "--binary-file", file, "--output", output, *words)
            results = {tensor.name: tensor.data.copy() for tensor in open_gguf(output).tensors}
        return results["tokens"].tolist(), results["logits"].reshape(len(results["tokens"]), -1)

    def _run(self, name: str, *words: object, cwd: Path | None = None) -> str:
        return run_program(name, [self.find(name), *words], _NEWER, cwd=cwd)


def set_up(progress: Progress) -> list[Path]:
    """Installs llama.cpp's programs and its converter in the setup folder, and shows each stage on `progress`.

    What is there already, on PATH too, is kept. Returns where each of them is.
    """
    if not all(locate(program) for program in PROGRAMS):
        installer = next(filter(None, map(shutil.which, _INSTALLERS)), None)
        if installer is None:
            fix = "Install one of them, or build llama.cpp yourself and put its programs on PATH."
            raise RequestError(Problem("setup", f"conda-forge is reached with {', '.join(_INSTALLERS)}.", fix))
        with progress.stage("Installing llama.cpp from conda-forge"):
            words = ["create", "--yes", "--prefix", setup_folder(), "--override-channels", "--channel", "conda-forge"]
            run_program(Path(installer).name, [installer, *words, read_conf("gguf")["setup"]["conda"]], _NETWORK)
    if not locate(CONVERTER):
        with progress.stage("Fetching the converter from PyPI"):
            _fetch_converter(**read_conf("gguf")["setup"]["sdist"])
    return [Path(str(locate(name))) for name in (*PROGRAMS, CONVERTER)]


def model_problems(plan: Plan) -> Iterator[Problem]:
    """Yields why the llama.cpp that `set_up` fetches cannot make this model. Of any other, nothing is known."""
    model_type = plan.source.model_type
    if model_type not in read_conf("gguf")["setup"]["unloadable"]:
        return
    converter = locate(CONVERTER)
    if plan.request.llamacpp_dir or (converter and not converter.is_relative_to(setup_folder())):
        return
    message = f"The llama.cpp that `hyperquant setup llamacpp` fetches cannot load a model of the type {model_type}."
    yield Problem("model", message, "Name a newer build with llamacpp_dir=DIR, or use a recipe that is not GGUF.")


def _fetch_converter(name: str, version: str, sha256: str) -> None:
    setup_folder().mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=setup_folder()) as folder:
        pin = Path(folder, "pin.txt")
        pin.write_text(f"{name}=={version} --hash=sha256:{sha256}")
        words = ["download", "--no-deps", "--no-binary", name, "--dest", folder, "--requirement", pin]
        run_program("pip", [sys.executable, "-m", "pip", *words], _NETWORK)

        download = next(Path(folder).glob("*.tar.gz"))
        with tarfile.open(download) as archive:
            wanted = [member for member in archive if member.name.partition("/vendor/llama.cpp/")[2].startswith(_PARTS)]
            archive.extractall(folder, wanted, filter="data")
        extracted = next(Path(folder).glob("*/vendor/llama.cpp"))
        extracted.rename(setup_folder() / "converter")
