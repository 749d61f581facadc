"""`hyperquant doctor`: looks this machine over. torch and Quark are tried in a child, which may crash."""

import json
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Any, Literal

from packaging.requirements import Requirement

from hyperquant.config import catalog
from hyperquant.core.conf import names_in
from hyperquant.core.diagnosis import diagnose
from hyperquant.core.errors import shorten
from hyperquant.core.units import in_bytes
from hyperquant.planning.machine import DRIVERS, matching_profile, unused_drivers
from hyperquant.serve.command import usual_program
from hyperquant.serve.server import how_to_install

_TORCH_PROBE = """
import json, torch
from hyperquant.runtime.devices import missing_gpu_compiler
gpus = []
for index in range(torch.cuda.device_count()):
    found = torch.cuda.get_device_properties(index)
    arch = found.gcnArchName.partition(":")[0] if torch.version.hip else f"sm{found.major}{found.minor}"
    torch.ones(1, device=index).sum().item()
    free, total = torch.cuda.mem_get_info(index)
    gpus.append({"name": found.name, "arch": arch, "free": free, "total": total})
found = {"version": torch.__version__, "rocm": torch.version.hip, "cuda": torch.version.cuda, "gpus": gpus}
problem = missing_gpu_compiler()
if problem:
    found["no_compiler"] = [problem.where, problem.fix]
print(json.dumps(found))
"""
_QUARK_PROBE = """
import hyperquant.core.process
hyperquant.core.process.is_ours = True
import hyperquant.quantize.quark_adapter
print("{}")
"""
_PROBE_SECONDS = 900


@dataclass(frozen=True)
class Finding:
    """One line of the doctor's report: what was checked, how it stands, and the way out."""

    subject: str
    status: Literal["ok", "note", "problem"]
    detail: str
    fix: str = ""


def check_machine() -> Iterator[Finding]:
    """Yields a finding on Python, the libraries, the compiler, each GPU and each engine, as soon as it is known."""
    supported = (3, 11) <= sys.version_info[:2] <= (3, 13)
    yield _ok_or_problem("Python", supported, platform.python_version(), "Quark needs Python 3.11 to 3.13.")
    yield _check_version("transformers")
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    fix = "Quark builds kernels when first imported. Install one (`apt install g++`), or name it in CXX."
    yield _ok_or_problem("C++ compiler", compiler is not None, compiler or "not found", fix)

    torch = _probe("torch", _TORCH_PROBE)
    if isinstance(torch, Finding):
        yield torch
        yield _check_quark(obstacle="torch fails")
    else:
        yield from torch_findings(torch)
        yield _check_quark(obstacle="it cannot build its kernels" if "no_compiler" in torch else None)

    for engine in map(catalog.engine, names_in("engines")):
        if not engine.serve.listen:
            continue
        program = usual_program(engine)
        if program:
            yield Finding(engine.title, "ok", str(program))
        else:
            yield Finding(engine.title, "note", "not on PATH", f"Optional, for serving. {how_to_install(engine)}")


def torch_findings(torch: dict[str, Any]) -> Iterator[Finding]:
    """Takes what the torch probe printed, and yields findings on its build, each GPU and their compiler."""
    build = next((f"{title} {torch[key]}" for key, (title, _) in DRIVERS.items() if torch[key]), "CPU")
    # It is a problem if torch sees no GPU while the machine has a driver that this build cannot use.
    unused = unused_drivers(torch)
    fix = f"This machine has a {' and a '.join(unused)} driver: install that build of torch, from pytorch.org."
    yield _ok_or_problem("torch", bool(torch["gpus"]) or not unused, f"{torch['version']}, {build} build", fix)

    if not torch["gpus"]:
        yield Finding("GPU", "note", "torch sees none, so jobs run on the CPU; any gpu= can still be the target")
    for index, gpu in enumerate(torch["gpus"]):
        yield _check_gpu(index, gpu)
    if "no_compiler" in torch:
        compiler, fix = torch["no_compiler"]
        yield Finding(compiler, "problem", "not found, and Quark needs it where torch sees a GPU", fix)


def _check_gpu(index: int, gpu: dict[str, Any]) -> Finding:
    detail = f"{gpu['name']} ({gpu['arch']}), {in_bytes(gpu['free'])} of {in_bytes(gpu['total'])} free"
    profile = matching_profile(gpu["name"], gpu["arch"], gpu["total"])
    if profile:
        detail += f"; gpu={profile}"
    else:
        detail += "; no profile has its architecture"
    fix = "Most of it is in use: stop what holds it, or choose another with recipe.device=cuda:N."
    return _ok_or_problem(f"GPU {index}", gpu["free"] > gpu["total"] / 10, detail, fix)


def _check_quark(obstacle: str | None) -> Finding:
    version = _check_version("amd-quark")
    if version.status != "ok":
        return version
    if obstacle:
        return Finding("amd-quark", "note", f"{version.detail}, not tried because {obstacle}")
    outcome = _probe("amd-quark", _QUARK_PROBE)
    if isinstance(outcome, Finding):
        return outcome
    return version


def _check_version(package: str) -> Finding:
    """Compares the installed version of a package with what hyperquant requires."""
    requirements = map(Requirement, metadata.requires("hyperquant") or ())
    needed = next(requirement for requirement in requirements if requirement.name == package)
    fix = f'Run `pip install "{needed}"`.'
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        return Finding(package, "problem", "not installed", fix)
    return _ok_or_problem(package, needed.specifier.contains(version, prereleases=True), version, fix)


def _probe(subject: str, script: str) -> dict[str, Any] | Finding:
    """Runs the script in a new Python. Returns the JSON that it printed last, or a finding on why it failed."""
    fix = f"Install {subject} again."
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", script], capture_output=True, text=True, timeout=_PROBE_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return Finding(subject, "problem", f"its import hung for {_PROBE_SECONDS} s", fix)
    if done.returncode == 0:
        return dict(json.loads(done.stdout.splitlines()[-1]))

    detail = f"it crashed with code {done.returncode}"
    error_lines = done.stderr.strip().splitlines()
    if error_lines:
        detail = shorten(error_lines[-1], 200)
    known_fault = diagnose(done.stderr)
    if known_fault:
        fix = f"{known_fault.message} {known_fault.fix}"
    return Finding(subject, "problem", detail, fix)


def _ok_or_problem(subject: str, is_ok: bool, detail: str, fix: str) -> Finding:
    if is_ok:
        return Finding(subject, "ok", detail)
    return Finding(subject, "problem", detail, fix)
