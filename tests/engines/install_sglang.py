"""Installs SGLang's Python into the venv that runs this file, for the tests of its loader alone.

It cannot serve from there: the packages of GPU kernels are left out, and so is all that its models do not import.
"""

import re
import subprocess
import sys
from importlib import metadata

VERSION = "1.0.1"
# SGLang's own requirements say which release of each.
WANTED = {
    *("aiohttp", "blake3", "compressed-tensors", "einops", "fastapi", "gguf", "meteorjson", "msgspec", "openai"),
    *("partial_json_parser", "pillow", "psutil", "pybase64", "pyzmq", "requests", "sentencepiece", "transformers"),
    "uvicorn",
}
# It imports these too, and leaves it to packages that we do without to bring them.
INDIRECT = ["dill", "jsonschema"]


def install(*words):
    # Most of these files are never imported, so compiling them all would take longer than the rest.
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts"]
    subprocess.run([*pip, *words], check=True)


install("--no-deps", f"sglang=={VERSION}")
needs = [need for need in metadata.requires("sglang") if ";" not in need and re.match(r"[\w-]+", need)[0] in WANTED]
install("torch==2.13.0", *needs, *INDIRECT)
