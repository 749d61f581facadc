"""Compares the plan's estimate of a job's time with the time that the job takes. The machine should be idle.

    python benchmarks/duration.py "recipe=fp8 model=M" "recipe=int4_gptq model=N"

Each job starts with an empty cache of hyperquant's, and its model must have been downloaded.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time

COMMAND = [sys.executable, "-m", "hyperquant"]


def estimated_and_taken(words):
    with tempfile.TemporaryDirectory() as folder:
        options = {"env": os.environ | {"HYPERQUANT_CACHE": f"{folder}/cache"}, "capture_output": True, "check": True}
        words = ["gpu=mi355x", *words, f"output_dir={folder}/run"]
        plan = json.loads(subprocess.run([*COMMAND, "plan", *words, "--json"], **options).stdout)
        started = time.perf_counter()
        subprocess.run([*COMMAND, *words], **options)
        return plan["this_machine"]["seconds"], time.perf_counter() - started


if __name__ == "__main__":
    print("| Job | Estimated | Taken | Ratio |\n|---|---|---|---|")
    for job in sys.argv[1:]:
        estimated, taken = estimated_and_taken(shlex.split(job))
        print(f"| `{job}` | {estimated} s | {taken:.0f} s | {estimated / taken:.2f} |", flush=True)
