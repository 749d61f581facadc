"""hyperquant beside plain Quark, llm-compressor and the floor: whole processes, in turn, with cold caches.

    python benchmarks/speed.py DOCUMENTS.jsonl HELD_OUT.txt [JOB…]

With no JOB, it runs the races that have a target, and prints their table. It uses a GPU where there is one.
llm-compressor needs its own venv: `make .venv-llmcompressor/installed`.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

from hyperquant.model.locate import open_model, with_weights

HERE = Path(__file__).parent
HYPERQUANT = [sys.executable, "-m", "hyperquant"]
SMOLLM, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"


@dataclass
class Cost:
    seconds: float
    cpu_seconds: float
    peak_gb: float
    stages: dict[str, float] | None = None
    kl: float | None = None


def measure(label, words, held_out=None):
    """`words` is a function of the scratch folder. Fidelity is measured once the clock has stopped."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        command = [str(word) for word in words(Path(folder))]
        started = time.monotonic()
        process = subprocess.Popen(
            command, env=os.environ | {"HYPERQUANT_CACHE": f"{folder}/cache"}, stdout=log, stderr=log
        )
        _, status, usage = os.wait4(process.pid, 0)
        cost = Cost(time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)
        if status:
            log.seek(0)
            sys.exit(f"{label} failed:\n{log.read()[-3000:]}")
        for result in Path(folder).glob("out/result.json"):
            if held_out:
                evaluate = [*HYPERQUANT, "evaluate", result.parent, f"recipe.evaluation.text={held_out}"]
                subprocess.run(evaluate, stdout=log, stderr=log, check=True)
            figures = json.loads(result.read_text())
            cost.stages, cost.kl = figures["seconds"], figures["fidelity"]["kl"]
    print(f"  {label:34}{cost.seconds:7.1f} s{cost.cpu_seconds:7.1f} CPU s{cost.peak_gb:6.2f} GB", flush=True)
    return cost


def ours(label, model, *words, texts=None, seq_len=512, held_out=None):
    if texts:
        keys = {"dataset": texts, "samples": len(texts.read_text().splitlines()), "seq_len": seq_len}
        words += tuple(f"recipe.calibration.{key}={value}" for key, value in keys.items())
    common = ["gpu=mi355x", f"model={model}", "recipe.evaluation.text=null"]
    return measure(label, lambda folder: [*HYPERQUANT, *words, *common, f"output_dir={folder}/out"], held_out)


def rival(name, model, scheme, *flags, texts=None, seq_len=512):
    python = (
        HERE.parent / ".venv-llmcompressor/bin/python"
        if name in ("llm_compressor", "model_free_ptq")
        else sys.executable
    )
    flags += ("--texts", texts, "--seq-len", seq_len) if texts else ()
    return measure(
        f"{name}, {scheme}", lambda folder: [python, HERE / "rivals.py", name, model, scheme, folder, *flags]
    )


def documents(count, words_each=None):
    """A file of the first documents, or of equal pieces of them that fill any sample."""
    texts = [json.loads(line)["text"] for line in arguments.documents.read_text().splitlines()]
    if words_each:
        words = " ".join(texts).split()
        texts = [" ".join(words[start : start + words_each]) for start in range(0, len(words), words_each)]
    path = scratch / f"{count}-{words_each}.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts[:count]))
    return path


def fetched(model):
    """Its weights are read once, or whoever runs first would pay for the disk and the others would not."""
    folder = with_weights(open_model(str(model))).folder
    for path in Path(folder).glob("*.safetensors"):
        with path.open("rb") as weights, Path(os.devnull).open("wb") as nowhere:
            shutil.copyfileobj(weights, nowhere)
    return folder


def paired(first, second):
    """The median, over pairs of runs, of the first's time over the second's; and the second's last cost."""
    ratios = []
    for _ in range(arguments.pairs):
        slow, quick = first(), second()
        ratios.append(slow.seconds / quick.seconds)
    return statistics.median(ratios), quick


def race(title, theirs, mine):
    """A row of the table: the rival's median time and memory against ours, over pairs of runs."""
    pairs = [(theirs(), mine()) for _ in range(arguments.pairs)]
    ratio = statistics.median(slow.seconds / quick.seconds for slow, quick in pairs)
    cells = []
    for costs in reversed(list(zip(*pairs, strict=True))):
        seconds = statistics.median(cost.seconds for cost in costs)
        cells.append(f"{seconds:.1f} s, {max(cost.peak_gb for cost in costs):.1f} GB")
    return f"| {title} | {' | '.join(cells)} | {ratio:.2f} |"


def to_nearest():
    for shape, recipe, scheme in (("dense", "ptpc_fp8", "ptpc_fp8"), ("moe", "mxfp4_moe", "mxfp4")):
        model = seeded(shape, arguments.blocks)
        mine = partial(ours, f"hyperquant, {recipe}", model, f"recipe={recipe}")
        yield race(
            f"`{recipe}`, {shape}, against `model_free_ptq`", partial(rival, "model_free_ptq", model, scheme), mine
        )


def static():
    model, texts = seeded("dense", arguments.blocks), documents(16, words_each=600)
    theirs = partial(rival, "llm_compressor", model, "fp8", texts=texts)
    yield race(
        "`fp8`, dense, against llm-compressor", theirs, partial(ours, "hyperquant", model, "recipe=fp8", texts=texts)
    )


def wide_gptq():
    for shape in ("dense", "moe"):
        model, texts = seeded(shape, arguments.gptq_blocks), documents(16, words_each=600)
        theirs = partial(rival, "llm_compressor", model, "uint4_wo_32", "--gptq", texts=texts)
        mine = partial(ours, "hyperquant", model, "recipe=int4_gptq", "recipe.algorithm=gptq", texts=texts)
        yield race(f"GPTQ, {shape}, against llm-compressor", theirs, mine)


def fp8():
    model, texts = fetched(SMOLLM), documents(arguments.count)
    cost = ours("hyperquant", model, "recipe=fp8", texts=texts)
    for name in ("quark", "llm_compressor"):
        yield f"{rival(name, model, 'fp8', texts=texts).seconds / cost.seconds:.2f} times as fast as {name}"
    for name in ("floor", "floor_in_fp32"):
        yield f"{cost.seconds / rival(name, model, 'fp8', texts=texts).seconds:.2f} times the time of the {name}"


def moe():
    model = fetched(GRANITE)
    theirs = partial(rival, "llm_compressor", model, "ptpc_fp8")
    ratio, cost = paired(theirs, partial(ours, "hyperquant", model, "recipe=ptpc_fp8"))
    yield f"{ratio:.2f} times as fast as llm_compressor"
    yield f"a peak of {cost.peak_gb:.2f} GB"


def large():
    model = seeded("dense", 32)
    costs = ours("ptpc_fp8", model, "recipe=ptpc_fp8"), ours("fp8", model, "recipe=fp8", texts=documents(4), seq_len=64)
    yield f"a peak of {max(cost.peak_gb for cost in costs):.2f} GB"


def gptq():
    model, texts = fetched(SMOLLM), documents(16, words_each=600)
    theirs = partial(rival, "llm_compressor", model, "uint4_wo_32", "--gptq", texts=texts)
    mine = partial(ours, "hyperquant", model, "recipe=int4_gptq", texts=texts, held_out=arguments.held_out)
    ratio, cost = paired(theirs, mine)
    yield f"{ratio:.2f} times as fast as llm_compressor"
    yield f"a KL divergence of {cost.kl:.4f}"


def default():
    """The README's job, with its evidence, against the same job with none. Here a lower ratio is better."""
    model = fetched(SMOLLM)
    words = [*HYPERQUANT, "recipe=fp8", "gpu=mi355x", f"model={model}"]
    as_typed = partial(measure, "as typed", lambda folder: [*words, f"output_dir={folder}/out"])
    bare = partial(ours, "with no evidence", model, "recipe=fp8")
    yield race("`fp8` on SmolLM2 with no evidence, against the same as typed", as_typed, bare)


def workers():
    model = fetched(SMOLLM)
    for recipe, texts in (("fp8", documents(128)), ("int4_gptq", documents(16, words_each=600))):
        one = partial(ours, f"{recipe}, one worker", model, f"recipe={recipe}", texts=texts)
        two = partial(ours, f"{recipe}, two workers", model, f"recipe={recipe}", "workers=2", texts=texts)
        with patch.dict(os.environ, OMP_NUM_THREADS="1"):
            yield f"{recipe}: two workers of one thread are {paired(one, two)[0]:.2f} times as fast as one"


def sweep():
    model, texts = fetched(SMOLLM), documents(arguments.count)
    cost = ours("hyperquant", model, "-m", "recipe=fp8,ptpc_fp8,mxfp4,mxfp4_fp8", texts=texts)
    needs = {"fp8": texts, "ptpc_fp8": None, "mxfp4": None, "mxfp4_fp8": texts}
    total = sum(rival("quark", model, scheme, texts=needed).seconds for scheme, needed in needs.items())
    yield f"{total / cost.seconds:.2f} times as fast as four plain Quark runs"


def scaling():
    def job(blocks, samples):
        model, texts = seeded("narrow", blocks), documents(samples, words_each=200)
        return ours(f"{blocks} blocks, {samples} samples", model, "recipe=fp8", texts=texts, seq_len=128)

    base = job(4, 4)
    for what, cost in (("blocks", job(40, 4)), ("samples", job(4, 40))):
        time_ratio, memory_ratio = cost.stages["Quantizing"] / base.stages["Quantizing"], cost.peak_gb / base.peak_gb
        yield f"ten times the {what}: {time_ratio:.1f} times the time to quantize, {memory_ratio:.2f} times the memory"


def search():
    """A calibration pass is the stage in which the recipe fp8 runs the same text through the model."""
    model, texts = fetched(SMOLLM), documents(16, words_each=600)
    one_pass = ours("fp8", model, "recipe=fp8", texts=texts).stages["Quantizing"]
    stages = ours("auto", model, "recipe=auto", "recipe.goal.max_gb=0.124", texts=texts).stages
    for stage in ("Measuring sensitivity", "Quantizing"):
        yield f"{stage}: {stages[stage] / one_pass:.1f} calibration passes"


def seeded(shape, blocks):
    folder = scratch / f"{shape}-{blocks}"
    if not folder.exists():
        # In a process of its own, since a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, HERE / "seeded.py", shape, str(blocks), SMOLLM, folder], check=True)
        os.sync()
    return fetched(folder)


RACES = (to_nearest, static, wide_gptq, default)
JOBS = {job.__name__: job for job in (*RACES, fp8, moe, large, gptq, sweep, scaling, search, workers)}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("documents", type=Path)
parser.add_argument("held_out", type=Path, help="other text, for the KL divergence after GPTQ")
parser.add_argument("--count", type=int, default=64, help="how many documents the jobs fp8 and sweep calibrate on")
parser.add_argument("--pairs", type=int, default=3, help="of runs, for each ratio that is a median")
parser.add_argument("--blocks", type=int, default=4, help="of real width, for to_nearest and static; 32 suits a GPU")
parser.add_argument("--gptq-blocks", type=int, default=1, help="of real width, for wide_gptq; 8 suits a GPU")
parser.add_argument("jobs", nargs="*", default=[job.__name__ for job in RACES], metavar="JOB", help=", ".join(JOBS))
arguments = parser.parse_intermixed_args()
table = []
with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    for job in arguments.jobs:
        print(job, flush=True)
        for finding in JOBS[job]():
            print(f"  => {finding}", flush=True)
            if JOBS[job] in RACES:
                table.append(finding)
if table:
    print("", "| Job | Ours | The other | Its time over ours |", "|---|---|---|---|", *table, sep="\n")
