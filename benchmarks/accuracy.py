"""Fidelity of recipes and of rivals on a real model, as a Markdown table.

    python benchmarks/accuracy.py HELD_OUT.txt fp8 "fp8 recipe.calibration.samples=4" "auto recipe.goal.max_kl=0.1"
    python benchmarks/accuracy.py PROSE.txt --also MATHS.txt mxfp4_tuned "llm-compressor mxfp4" "autoround mxfp4"

A rival's job is its name, a format (uint4_wo_32, mxfp4, mxfp4_weight_only or nvfp4), then any of its options:

    llm-compressor  smoothing=awq|smoothquant|none hadamard=true|false observer=NAME distill=true|false
    autoround       iters=N alg_ext=true|false neuqi=true|false hadamard=true|false

With experts=true, either leaves attention alone, which in Granite leaves only the experts.
Their mxfp4_weight_only has 16-bit activations.
A job also takes recipe.calibration.* and recipe.evaluation.*, which choose its text as they do for int4_tuned.
Each rival needs its own venv: `make .venv-llmcompressor/installed .venv-autoround/installed`.
CPU seconds cover loading, quantizing and saving, and our verification, but neither imports nor measuring.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import hyperquant.jobs.stages  # noqa: F401 (imports Quark and torch before any clock starts)

# isort: split
import torch
from accuracy_rivals import cpu_seconds

from hyperquant import HyperquantError
from hyperquant.cli.finished_run import read_run
from hyperquant.config.compose import request_from
from hyperquant.core.console import console
from hyperquant.core.errors import RequestError
from hyperquant.core.measurements import Fidelity
from hyperquant.core.progress import Progress
from hyperquant.evaluate.evaluator import Evaluator
from hyperquant.formats import format_named
from hyperquant.formats.exporter import Outputs
from hyperquant.jobs.calibration_text import with_general_samples
from hyperquant.jobs.folder import weight_bytes
from hyperquant.jobs.planner import judge
from hyperquant.jobs.start import evaluate_again, run_job
from hyperquant.runtime.context import JobContext
from hyperquant.text.sources import read_corpus, text_source
from hyperquant.text.tokens import in_equal_windows

HERE = Path(__file__).resolve().parent
VENVS = {"llm-compressor": ".venv-llmcompressor", "autoround": ".venv-autoround"}
# Each rival's options in each format, with their defaults. vLLM does not load AutoRound's Hadamard transform.
OPTIONS = {
    "llm-compressor": {
        "uint4_wo_32": {"smoothing": "awq", "hadamard": False, "observer": "memoryless_mse"},
        "mxfp4": {"smoothing": "smoothquant", "hadamard": True, "observer": "memoryless_mse"},
        "mxfp4_weight_only": {"smoothing": "none", "hadamard": False, "observer": "memoryless_mse"},
        "nvfp4": {"smoothing": "smoothquant", "hadamard": False, "observer": "nvfp4_expanded_mse"},
    },
    "autoround": {
        "uint4_wo_32": {"iters": None, "alg_ext": False, "neuqi": False, "hadamard": False},
        "mxfp4": {"iters": None, "alg_ext": True, "neuqi": False, "hadamard": False},
        "mxfp4_weight_only": {"iters": None, "alg_ext": True, "neuqi": False, "hadamard": False},
        "nvfp4": {"iters": None, "alg_ext": True, "neuqi": False, "hadamard": False},
    },
}
IN_ALL_FORMATS = {"llm-compressor": {"experts": False, "distill": False}, "autoround": {"experts": False}}
# Without huge pages, AutoRound spends most of its time on the page faults of its large tensors.
FEWER_PAGE_FAULTS = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


@dataclass
class Row:
    """What one job gave. `fidelities` has one entry for each held-out text."""

    export_bytes: int
    source_bytes: int
    cpu_seconds: float
    fidelities: list[Fidelity]
    unseen: Fidelity | None = None


class RivalExport:
    """Stands in for an exporter, so that the evaluator compares a rival's saved logits with our source's."""

    def __init__(self, exporter, text):
        self.source_logits = exporter.source_logits
        self.text = text

    def as_read(self, folder, samples):
        return samples

    def both_outputs(self, folder, samples, step):
        saved = (torch.load(folder / "logits" / f"{self.text}-{index}.pt") for index in range(len(samples)))
        return Outputs(self.source_logits(samples, step)), Outputs(saved)


def request_for(recipe, words, folder, arguments):
    """The request for a recipe on the command line's model and texts. `words` override them."""
    settings = {
        "recipe": recipe,
        "gpu": "mi355x",
        "model": arguments.model,
        "output_dir": folder,
        "recipe.evaluation.text": arguments.text,
        "recipe.calibration.dataset": arguments.calibration,
        "recipe.calibration.samples": arguments.samples,
        "recipe.calibration.seq_len": arguments.seq_len,
        "recipe.calibration.general_samples": 0,  # All jobs get the same text, unless one asks for more.
    }
    settings |= dict(word.split("=", 1) for word in words)
    return request_from([f"{key}={value}" for key, value in settings.items() if value is not None])


def ours(recipe, words, folder, arguments):
    """Makes a recipe's model in this process, and measures it on each text."""
    request = request_for(recipe, words, folder, arguments)
    texts = [request.recipe.evaluation.text, *arguments.also]
    # Only a search needs its measurements to choose a model, so any other job is timed without them.
    if not request.recipe.goal:
        request = request_for(recipe, [*words, "recipe.evaluation.text=null"], folder, arguments)
    started = cpu_seconds()
    result = run_job(request, Progress(console(stderr=True)))
    seconds = cpu_seconds() - started

    fidelities = [measure_again(folder, text) for text in texts]
    row = Row(result.size.export_bytes, result.size.source_bytes, seconds, fidelities)
    if arguments.unseen and result.search:
        row.unseen = measure_again(folder, arguments.unseen)
    return row


def measure_again(folder, text):
    """The fidelity of the finished run in this folder, on another text."""
    words = ["recipe.evaluation.max_kl=null", f"recipe.evaluation.text={text}"]
    request, earlier = read_run(folder, words, keys=("recipe.evaluation.",), config_dir=None)
    return evaluate_again(request, earlier, Progress(console(stderr=True))).fidelity


def read_rival_job(rival, words):
    """Returns the job's format, the rival's options, and the overrides that choose its text."""
    if not words or words[0] not in OPTIONS[rival]:
        sys.exit(f"{rival} needs a format: one of {', '.join(OPTIONS[rival])}.")
    if not (HERE.parent / VENVS[rival] / "installed").exists():
        sys.exit(f"{rival} needs its own venv. Run `make {VENVS[rival]}/installed`.")
    scheme = words[0]
    options = IN_ALL_FORMATS[rival] | OPTIONS[rival][scheme]
    overrides = []
    for word in words[1:]:
        key, _, value = word.partition("=")
        if key.startswith(("recipe.calibration.", "recipe.evaluation.")):
            overrides.append(word)
        elif key == "iters" and key in options and value.isdecimal():
            options[key] = int(value)
        elif isinstance(options.get(key), bool) and value in ("true", "false"):
            options[key] = value == "true"
        elif key in options and (key == "observer" or (key == "smoothing" and value in ("awq", "smoothquant", "none"))):
            options[key] = value
        else:
            sys.exit(f"{rival} does not take {word}. --help lists its options.")
    return scheme, options, overrides


def theirs(rival, words, folder, arguments):
    """Has a rival make its model from our token ids, and measures its logits as we measure our own."""
    scheme, options, overrides = read_rival_job(rival, words)
    verdict = judge(request_for("int4_tuned", overrides, folder, arguments))
    if verdict.mistakes or not verdict.plan:
        raise RequestError(*verdict.mistakes, *verdict.refusals)
    export_format = format_named(verdict.plan.recipe.format.name)
    with JobContext(verdict.plan, Progress(console(stderr=True)), folder, export_format.run_source) as context:
        context.fetch_source()
        plan = context.plan
        calibration = text_of(context, plan.recipe, "calibration")
        held_out = [text_of(context, plan.recipe, "evaluation", calibration)]
        for text in arguments.also:
            request = request_for("int4_tuned", [*overrides, f"recipe.evaluation.text={text}"], folder, arguments)
            held_out.append(text_of(context, judge(request).plan.recipe, "evaluation", calibration))
        job = {
            "rival": rival,
            "scheme": scheme,
            "options": options,
            "model": str(plan.source.folder),
            "calibration": in_equal_windows(with_general_samples(context, calibration.samples)),
            "held_out": [text.samples for text in held_out],
        }
        seconds = run_rival(job, folder)

        exporter = export_format.exporter(context, plan)
        fidelities = []
        for number, text in enumerate(held_out):
            fidelities.append(Evaluator(context, None).fidelity(RivalExport(exporter, number), folder, text))
    return Row(weight_bytes(folder / "model"), plan.source.bytes_on_disk(), seconds, fidelities)


def text_of(context, recipe, purpose, calibrated=None):
    """The token ids that a job with this recipe calibrates on, or measures on after it has `calibrated` on some."""
    return context.text(read_corpus(text_source(recipe, purpose)), calibrated)


def run_rival(job, folder):
    """Runs accuracy_rivals.py in the rival's venv, and returns the CPU seconds that making the model took."""
    (folder / "job.json").write_text(json.dumps(job))
    command = [HERE.parent / VENVS[job["rival"]] / "bin/python", HERE / "accuracy_rivals.py", folder]
    # Rivals leave logs in the working directory.
    subprocess.run(command, cwd=folder, env=os.environ | FEWER_PAGE_FAULTS, stdout=sys.stderr, check=True)
    return json.loads((folder / "cpu_seconds.json").read_text())


def print_header(arguments):
    """Prints the table's head, with a column of KL for each text."""
    kl_columns = ["KL"]
    if arguments.also:
        kl_columns = [f"KL, {Path(text).name}" for text in (arguments.text, *arguments.also)]
    columns = ["Recipe", "MB", "Size", *kl_columns, "Top-1", "Perplexity", "CPU s"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)


def print_row(job, row):
    """Prints one job's line of the table."""
    first = row.fidelities[0]
    kls = [f"{fidelity.kl:.4f}" for fidelity in row.fidelities]
    if row.unseen:
        kls[0] += f" (unseen: {row.unseen.kl:.4f})"
    print(
        f"| `{job}` | {row.export_bytes / 1e6:.2f} | {row.export_bytes / row.source_bytes:.1%} | {' | '.join(kls)} "
        f"| {first.top1:.1%} | {first.source_perplexity:.2f} → {first.export_perplexity:.2f} | {row.cpu_seconds:.0f} |",
        flush=True,
    )


def main():
    """Runs each job in turn. One that fails does not stop the others, but makes the exit code 1."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", help="text that no recipe calibrates on")
    parser.add_argument("jobs", nargs="+", help="a recipe's name, or a rival and a format, then any overrides")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--also", action="append", default=[], metavar="TEXT", help="one more text to give the KL on")
    parser.add_argument("--calibration", help="text to calibrate on, in place of each recipe's own")
    parser.add_argument("--samples", type=int, help="how many samples every job calibrates on")
    parser.add_argument("--seq-len", type=int, help="the most tokens in each of those samples")
    parser.add_argument("--unseen", help="a third text for searched models, since TEXT picks among a search's trials")
    arguments = parser.parse_intermixed_args()

    # A mistake in a rival's job should not wait for the jobs before it.
    for job in arguments.jobs:
        name, *words = job.split()
        if name in VENVS:
            read_rival_job(name, words)

    print_header(arguments)
    failures = []
    for job in arguments.jobs:
        name, *words = job.split()
        with tempfile.TemporaryDirectory() as folder:
            try:
                if name in VENVS:
                    print_row(job, theirs(name, words, Path(folder), arguments))
                else:
                    print_row(job, ours(name, words, Path(folder), arguments))
            except (HyperquantError, subprocess.CalledProcessError) as error:
                print(f"{job}: {error}", file=sys.stderr, flush=True)
                failures.append(job)
    if failures:
        sys.exit(f"These jobs failed: {', '.join(failures)}.")


if __name__ == "__main__":
    main()
