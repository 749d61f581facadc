"""`hyperquant doctor`: looks this machine over. torch and Quark are tried in a child, which may crash."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from packaging.requirements import Requirement

from hyperquant.config import catalog
from hyperquant.core.conf import names_in
from hyperquant.core.diagnosis import diagnose
from hyperquant.core.units import in_bytes
from hyperquant.serve.server import how_to_install, usual_program

_TORCH_PROBE = """
import json, torch
gpus = []
for index in range(torch.cuda.device_count()):
    found = torch.cuda.get_device_properties(index)
    arch = found.gcnArchName.partition(":")[0] if torch.version.hip else f"sm{found.major}{found.minor}"
    torch.ones(1, device=index).sum().item()
    free, total = torch.cuda.mem_get_info(index)
    gpus.append({"name": found.name, "arch": arch, "free": free, "total": total})
print(json.dumps({"version": torch.__version__, "rocm": torch.version.hip, "cuda": torch.version.cuda, "gpus": gpus}))
"""
_QUARK_PROBE = "import hyperquant.core.process as p; p.is_ours = True; import hyperquant.quantize; print('{}')"
_PROBE_SECONDS = 900
_DRIVERS = {"rocm": ("ROCm", Path("/dev/kfd")), "cuda": ("CUDA", Path("/dev/nvidiactl"))}


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "note", "problem"]
    detail: str
    fix: str = ""


def check_machine() -> Iterator[Finding]:
    supported = (3, 11) <= sys.version_info[:2] <= (3, 13)
    yield _judged("Python", supported, platform.python_version(), "Quark needs Python 3.11 to 3.13.")
    yield _version("transformers")
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    fix = "Quark builds kernels when first imported. Install one (`apt install g++`), or name it in CXX."
    yield _judged("C++ compiler", compiler is not None, compiler or "not found", fix)

    torch = _probe("torch", _TORCH_PROBE)
    yield from [torch] if isinstance(torch, Finding) else torch_findings(torch)
    quark = _version("amd-quark")
    if isinstance(torch, Finding) and quark.status == "ok":
        quark = Finding("amd-quark", "note", f"{quark.detail}, not tried because torch fails")
    elif quark.status == "ok" and isinstance(failure := _probe("amd-quark", _QUARK_PROBE), Finding):
        quark = failure
    yield quark

    for engine in map(catalog.engine, names_in("engines")):
        if engine.serve.listen:
            found, fix = str(usual_program(engine) or ""), f"Optional, for serving. {how_to_install(engine)}"
            yield Finding(engine.title, "ok", found) if found else Finding(engine.title, "note", "not on PATH", fix)


def torch_findings(torch: dict[str, Any]) -> Iterator[Finding]:
    build = next((f"{title} {torch[key]}" for key, (title, _) in _DRIVERS.items() if torch[key]), "CPU")
    wanted = [title for key, (title, driver) in _DRIVERS.items() if driver.exists() and not torch[key]]
    fix = f"This machine has a {' and a '.join(wanted)} driver: install that build of torch, from pytorch.org."
    yield _judged("torch", bool(torch["gpus"]) or not wanted, f"{torch['version']}, {build} build", fix)
    if not torch["gpus"]:
        yield Finding("GPU", "note", "torch sees none, so jobs run on the CPU; any gpu= can still be the target")
    for index, gpu in enumerate(torch["gpus"]):
        profile = matching_profile(gpu["name"], gpu["arch"], gpu["total"])
        detail = f"{gpu['name']} ({gpu['arch']}), {in_bytes(gpu['free'])} of {in_bytes(gpu['total'])} free"
        detail += f"; gpu={profile}" if profile else "; no profile has its architecture"
        fix = "Most of it is in use: stop what holds it, or choose another with recipe.device=cuda:N."
        yield _judged(f"GPU {index}", gpu["free"] > gpu["total"] / 10, detail, fix)


def matching_profile(name: str, arch: str, memory_bytes: int) -> str | None:
    """The profile that the GPU is named for, or else the one of its architecture nearest in memory."""
    squeezed = re.sub(r"\W", "", name.lower())
    best = min(
        (gpu for gpu in catalog.gpus() if gpu.arch == arch),
        key=lambda gpu: (gpu.name not in squeezed, abs((gpu.memory_gb or 0) - memory_bytes / 2**30)),
        default=None,
    )
    return best.name if best else None


def _judged(subject: str, good: bool, detail: str, fix: str) -> Finding:
    return Finding(subject, "ok", detail) if good else Finding(subject, "problem", detail, fix)


def _version(package: str) -> Finding:
    needed = next(need for need in map(Requirement, metadata.requires("hyperquant") or ()) if need.name == package)
    fix = f'Run `pip install "{needed}"`.'
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        return Finding(package, "problem", "not installed", fix)
    return _judged(package, needed.specifier.contains(version, prereleases=True), version, fix)


def _probe(subject: str, script: str) -> dict[str, Any] | Finding:
    fix = f"Install {subject} again."
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", script], capture_output=True, text=True, timeout=_PROBE_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return Finding(subject, "problem", f"its import hung for {_PROBE_SECONDS} s", fix)
    if done.returncode == 0:
        return dict(json.loads(done.stdout.splitlines()[-1]))
    last_line = next(reversed(done.stderr.strip().splitlines()), f"it crashed with code {done.returncode}")
    known = diagnose(done.stderr)
    return Finding(subject, "problem", last_line[:200], f"{known.message} {known.fix}" if known else fix)
