"""`make test-gpu`: runs jobs on the GPU and on the CPU, compares them, and writes a report to send back."""

import argparse
import faulthandler
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import tiny
import torch
from helpers import ROOT

import hyperquant
from hyperquant.runtime.devices import missing_gpu_compiler

_LIBRARIES = ("hyperquant", "torch", "amd-quark", "transformers", "accelerate")
_MOST_SECONDS_FOR_A_CHECK = 1800


class Job(NamedTuple):
    """`model` is a tiny model's type, or None for the real model."""

    model: str | None
    recipe: str
    overrides: tuple[str, ...] = ()
    is_resumed: bool = False
    workers: int = 1


QUICK_JOBS = {
    "fp8 with KV scales": Job("llama", "fp8"),
    "fp8, experts and Mamba": Job("granitemoehybrid", "fp8"),
    "fp8_block": Job("llama", "fp8_block"),
    "int4_gptq, resumed": Job("llama", "int4_gptq", is_resumed=True),
    "mxfp4_tuned": Job("llama", "mxfp4_tuned"),
    "nvfp4_tuned": Job("llama", "nvfp4_tuned"),
}
LONGER_JOBS = {
    "mxfp8": Job("llama", "mxfp8"),
    "int8": Job("llama", "fp8", ("recipe.scheme=int8",)),
    "ptpc_int8": Job("llama", "ptpc_int8"),
    "mxfp4, experts": Job("qwen3_moe", "mxfp4"),
    "int4_gptq, experts": Job("qwen3_moe", "int4_gptq"),
    "mxfp4_moe_tuned": Job("qwen3_moe", "mxfp4_moe_tuned", ("recipe.scheme=mxfp4",)),
    "int4_tuned, resumed": Job("llama", "int4_tuned", is_resumed=True),
    "fp8 attention": Job("qwen3", "fp8", ("recipe.attention=fp8",)),
    "rotation": Job("llama", "int4_gptq", ("recipe.algorithm=[rotation,gptq]",)),
    "gradient_balance": Job("llama", "int4_gptq", ("recipe.algorithm=[gradient_balance,gptq]",)),
    "awq": Job("llama", "int4_awq", ("recipe.algorithm=awq",)),
    "smoothquant": Job("llama", "ptpc_int8", ("recipe.algorithm=smoothquant",)),
    "autosmoothquant": Job("llama", "mxfp4", ("recipe.algorithm=autosmoothquant",)),
    "gptaq": Job("llama", "int4_gptq", ("recipe.algorithm=gptaq",)),
    "qronos, resumed": Job("llama", "int4_gptq", ("recipe.algorithm=qronos",), is_resumed=True),
    "self text": Job("granitemoe", "fp8", ("recipe.calibration.dataset=self", "recipe.calibration.seq_len=32")),
    "auto": Job("llama", "auto", ("recipe.goal.max_kl=0.02",)),
}
REAL_JOBS = {
    "real model, fp8": Job(None, "fp8"),
    "real model, int4_gptq": Job(None, "int4_gptq"),
}
JOBS_FOR_TWO_GPUS = {
    "the second GPU": Job("llama", "int4_gptq", ("recipe.device=cuda:1",)),
    "two workers, fp8": Job("granitemoehybrid", "fp8", workers=2),
    "two workers, int4_gptq": Job("qwen3_moe", "int4_gptq", workers=2),
}


class Comparison(NamedTuple):
    same_bytes: bool
    gpu_kl: float
    cpu_kl: float
    gpu_seconds: float
    cpu_seconds: float
    peak_bytes: int

    def __str__(self):
        weights = "the CPU's bytes" if self.same_bytes else "other bytes"
        return (
            f"{weights}, KL {self.gpu_kl:.4g} (CPU {self.cpu_kl:.4g}), "
            f"{self.gpu_seconds:.1f} s (CPU {self.cpu_seconds:.1f} s), peak {self.peak_bytes / 1e6:,.0f} MB"
        )


class Mismatch(Exception):
    """The job finished on the GPU, but not as on the CPU."""


def run_job(job: Job, folder: Path, source: Path | str) -> hyperquant.Result:
    """Runs the job on `source`, with its text and its output in a new `folder`."""
    folder.mkdir(parents=True)
    words = [*_text(job, folder), "allow_emulated=true", f"workers={job.workers}", *job.overrides]
    run = partial(hyperquant.run, job.recipe, "mi355x", model=source, output_dir=folder / "run", overrides=words)
    if job.is_resumed:
        return _stop_and_resume(run)
    return run()


def compare(job: Job, folder: Path, source: Path | str) -> Comparison:
    """Runs the job on `source` in a new `folder`, on the GPU and on the CPU. Raises Mismatch if they disagree."""
    gpus = range(torch.cuda.device_count())
    for gpu in gpus:
        torch.cuda.mem_get_info(gpu)  # Until a GPU is first used, it has no statistics to reset.
        torch.cuda.reset_peak_memory_stats(gpu)
    held_before = sum(map(torch.cuda.memory_allocated, gpus))
    start = time.perf_counter()
    on_gpu = run_job(job, folder / "gpu", source)
    middle = time.perf_counter()
    peak = sum(map(torch.cuda.max_memory_allocated, gpus)) - held_before
    on_cpu = run_job(Job(job.model, job.recipe, (*job.overrides, "recipe.device=cpu")), folder / "cpu", source)
    seconds = middle - start, time.perf_counter() - middle

    found = Comparison(_weights(on_gpu) == _weights(on_cpu), on_gpu.fidelity.kl, on_cpu.fidelity.kl, *seconds, peak)
    if peak <= 0:
        raise Mismatch(f"The job put nothing on the GPU: {found}")
    # A GPU sums in another order, and an algorithm then rounds some weights the other way. Tiny models feel that more.
    most_ratio = 1.5 if job.model else 1.2
    if not found.cpu_kl / most_ratio <= found.gpu_kl <= found.cpu_kl * most_ratio:
        raise Mismatch(f"The KL divergences are far apart: {found}")
    if found.same_bytes:
        for name, error in on_cpu.layer_errors.items():
            if abs(on_gpu.layer_errors[name] - error) > 1e-4:
                raise Mismatch(f"Verification gives {name} the error {on_gpu.layer_errors[name]}, and {error} on a CPU")
    return found


def _text(job, folder):
    """The overrides that give both devices the same text. A real model reads the project's own pages."""
    count = 8
    rows = tiny.sentences(2 * count)
    if job.model is None:
        count = 16
        pages = "\n".join(path.read_text() for path in sorted((ROOT / "docs").glob("*.md")))
        rows = [pages[start : start + 1000] for start in range(0, 2 * count * 1000, 1000)]
    for first, purpose in enumerate(("calibration", "evaluation")):
        (folder / f"{purpose}.jsonl").write_text("\n".join(json.dumps({"text": row}) for row in rows[first::2]))
    return [
        f"recipe.calibration.dataset={folder}/calibration.jsonl",
        f"recipe.calibration.samples={count}",
        "recipe.calibration.batch_size=4",
        f"recipe.evaluation.text={folder}/evaluation.jsonl",
        f"recipe.evaluation.samples={count}",
    ]


class _Stop(BaseException):
    """Ends a job as Ctrl-C would."""


def _stop_and_resume(run):
    from hyperquant.formats.one_pass import OnePass

    save = OnePass._save
    finished_blocks = []

    def save_and_stop_once(one_pass, state, shards):
        save(one_pass, state, shards)
        finished_blocks.append(state["finished"])
        if len(finished_blocks) == 1:
            raise _Stop

    with patch.object(OnePass, "_save", save_and_stop_once):
        with suppress(_Stop):
            run()
        result = run()
    if finished_blocks[:2] != [1, 2]:
        raise Mismatch("The job did not go on from its first block")
    return result


def _weights(result):
    return {name: checksum for name, checksum in result.export_checksums.items() if name.endswith(".safetensors")}


def describe_machine() -> list[str]:
    """The report's opening lines."""
    commit = "unknown"
    with suppress(OSError, subprocess.CalledProcessError):
        commit = subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True).strip()
    compilers = [name for name in ("c++", "nvcc", "hipcc") if shutil.which(name)]
    lines = [
        f"Commit {commit}, Python {platform.python_version()}, {platform.platform()}",
        ", ".join(f"{name} {metadata.version(name)}" for name in _LIBRARIES),
        f"CUDA {torch.version.cuda}, ROCm {torch.version.hip}, compilers on PATH: {', '.join(compilers) or 'none'}",
    ]
    for gpu in range(torch.cuda.device_count()):
        free, total = torch.cuda.mem_get_info(gpu)
        lines.append(f"GPU {gpu}: {torch.cuda.get_device_name(gpu)}, {free / 1e9:.0f} of {total / 1e9:.0f} GB free")
    return lines


def run_checks(jobs: dict[str, Job], real_model: str, work: Path, write: Callable[[str], None]) -> int:
    """Gives `write` a line for each job, and returns how many failed. A failure stops no other job."""
    failed = 0
    for number, (name, job) in enumerate(jobs.items()):
        # Should the process die, the report ends with the name of the job that it was running.
        write(f"{name:<24} ")
        if name in JOBS_FOR_TWO_GPUS and torch.cuda.device_count() < 2:
            write("skipped: it needs two GPUs\n")
            continue
        start = time.perf_counter()
        faulthandler.dump_traceback_later(_MOST_SECONDS_FOR_A_CHECK, exit=True, file=sys.__stderr__)
        try:
            source = real_model
            if job.model:
                source = tiny.save_model(work / f"source-{number}", job.model)
            write(f"ok: {compare(job, work / str(number), source)}\n")
        except Exception as error:
            failed += 1
            traceback.print_exc()
            write(f"FAILED after {time.perf_counter() - start:.1f} s: {_where_and_why(error)}\n")
        finally:
            faulthandler.cancel_dump_traceback_later()
    return failed


def _where_and_why(error):
    """The first cause of an error, and the last lines of code that led to it."""
    while error.__cause__ or error.__context__:
        error = error.__cause__ or error.__context__
    lines = [f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"]
    if not isinstance(error, Mismatch):
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames[:-2] if Path(frame.filename).is_relative_to(ROOT / "hyperquant")]
        for frame in (*ours[-2:], *frames[-2:]):
            lines.append(f"    at {'/'.join(Path(frame.filename).parts[-3:])}:{frame.lineno} in {frame.name}")
    return "\n".join(lines)


def main(words: list[str]) -> int:
    """Returns 0 if every check passed, and else 1."""
    jobs = QUICK_JOBS | LONGER_JOBS | REAL_JOBS | JOBS_FOR_TWO_GPUS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, required=True, help="the file to write")
    parser.add_argument("--model", required=True, help="a real small model: its id on the hub, or its folder")
    parser.add_argument("--only", nargs="+", choices=jobs, default=list(jobs), metavar="NAME", help="the checks to run")
    arguments = parser.parse_args(words)

    with arguments.report.open("w") as report, tempfile.TemporaryDirectory() as work:
        write = partial(print, end="", file=report, flush=True)
        if torch.cuda.device_count() == 0:
            write(f"No GPU: torch {torch.__version__} sees none, so nothing was checked.\n")
            return 1
        write("\n".join(describe_machine()) + "\n\n")
        problem = missing_gpu_compiler()
        if problem:
            write(f"Nothing was checked. {problem}\n")
            return 1
        with patch.dict(os.environ, HYPERQUANT_CACHE=f"{work}/cache"):
            failed = run_checks({name: jobs[name] for name in arguments.only}, arguments.model, Path(work), write)
        write(f"\nChecks that failed: {failed}\n")
    return int(failed > 0)


if __name__ == "__main__":
    faulthandler.enable()
    sys.exit(main(sys.argv[1:]))
