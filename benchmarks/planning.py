"""How the time to plan grows with a model's tensors, on sparse files of DeepSeek V3's build. All is in CPU seconds.

    python benchmarks/planning.py [--times 10]

The larger model has `times` as many tensors, from more experts and more blocks alike.
"""

import argparse
import gc
import io
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from hyperquant.cli import main as command
from hyperquant.config.compose import request_from
from hyperquant.jobs.planner import judge
from hyperquant.planning.source import OpenModels

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from frontier import DEEPSEEK_V3, write_model

TARGET = ["gpu=mi355x", "gpu.memory_gb=null", "tp=8"]
ONE_RECIPE = "fp8"
NO_RECIPE = "no recipe"
PLANS = {
    ONE_RECIPE: ["recipe=fp8"],
    NO_RECIPE: [],
    "roles and patterns": [
        "recipe=mxfp4",
        "recipe.layers={attention:ptpc_fp8,*.1?.mlp.experts:ptpc_fp8}",
        "recipe.exclude_layers=[shared_experts,*layers.0.*]",
    ],
    "auto": ["recipe=auto"],
}
SWEEP = ["fp8", "ptpc_fp8", "mxfp4"], ["mi355x", "mi350x", "mi300x"]


def seconds(work):
    gc.collect()
    started = time.process_time()
    work()
    return time.process_time() - started


def plan(words):
    with redirect_stdout(io.StringIO()) as printed:
        code = command(["plan", *words])
    if code:
        sys.exit(printed.getvalue())


def plan_sweep(model):
    models = OpenModels()
    for recipe in SWEEP[0]:
        for gpu in SWEEP[1]:
            judge(request_from([f"recipe={recipe}", *TARGET, f"gpu={gpu}", f"model={model}"]), models)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--times", type=float, default=10)
    times = parser.parse_args().times
    dense = DEEPSEEK_V3["first_k_dense_replace"]
    larger = {
        "n_routed_experts": round(DEEPSEEK_V3["n_routed_experts"] * times**0.5),
        "num_hidden_layers": dense + round((DEEPSEEK_V3["num_hidden_layers"] - dense) * times**0.5),
    }
    with tempfile.TemporaryDirectory() as scratch:
        models = [write_model(Path(scratch, "small")), write_model(Path(scratch, "large"), **larger)]
        plan(["recipe=fp8", *TARGET, "params=7b"])  # This pays for the imports.
        print(f"{'':22}{'DeepSeek V3':>12}{f'{times:g} times':>12}{'ratio':>8}")
        taken = {}
        for title, words in PLANS.items():
            small, large = taken[title] = [seconds(partial(plan, [*words, *TARGET, f"model={m}"])) for m in models]
            print(f"{title:22}{small:12.2f}{large:12.2f}{large / small:8.1f}", flush=True)
        ratios = [f"{none / one:.1f}" for none, one in zip(taken[NO_RECIPE], taken[ONE_RECIPE], strict=True)]
        print(f"No recipe takes {' and '.join(ratios)} times one recipe's time.")
        in_a_sweep = seconds(partial(plan_sweep, models[0])) / taken[ONE_RECIPE][0]
        print(f"Planning a sweep of {len(SWEEP[0]) * len(SWEEP[1])} jobs takes {in_a_sweep:.1f} times that of one.")


if __name__ == "__main__":
    main()
