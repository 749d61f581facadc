"""Fidelity of recipes on a real model, as a Markdown table.

python benchmarks/accuracy.py HELD_OUT.txt fp8 "fp8 recipe.calibration.samples=4" "auto gpu=a100 recipe.goal.max_kl=0.1"
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import hyperquant
from hyperquant.core.run_files import read_result

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", help="text that no recipe calibrates on")
parser.add_argument("jobs", nargs="+", help="a recipe's name, then any overrides")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--calibration", help="text to calibrate on, in place of each recipe's own")
parser.add_argument("--unseen", help="a third text for searched models, since TEXT picks among a search's trials")
arguments = parser.parse_args()

print("| Recipe | MB | Size | KL | Top-1 | Perplexity |\n|---|---|---|---|---|---|", flush=True)
for job in arguments.jobs:
    recipe, *words = job.split()
    settings = {"recipe.evaluation.text": arguments.text, "gpu": "mi355x"}
    if arguments.calibration:
        settings |= {"recipe.calibration.dataset": arguments.calibration}
    settings |= dict(word.split("=", 1) for word in words)
    gpu, overrides = settings.pop("gpu"), [f"{key}={value}" for key, value in settings.items()]
    with tempfile.TemporaryDirectory() as folder:
        result = hyperquant.run(recipe, gpu, model=arguments.model, output_dir=folder, overrides=overrides)
        size, fidelity, again = result.size, result.fidelity, ""
        if arguments.unseen and result.search:
            command = [sys.executable, "-m", "hyperquant", "evaluate", folder, "recipe.evaluation.max_kl=null"]
            subprocess.run([*command, f"recipe.evaluation.text={arguments.unseen}"], stdout=sys.stderr, check=True)
            again = f" (unseen: {read_result(Path(folder)).fidelity.kl:.4f})"
    print(
        f"| `{job}` | {size.export_bytes / 1e6:.2f} | {size.export_bytes / size.source_bytes:.1%} "
        f"| {fidelity.kl:.4f}{again} | {fidelity.top1:.1%} "
        f"| {fidelity.source_perplexity:.2f} → {fidelity.export_perplexity:.2f} |",
        flush=True,
    )
