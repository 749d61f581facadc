"""hyperquant beside plain Quark, llm-compressor and the floor: whole processes, in turn, with cold caches.

    python benchmarks/speed.py DOCUMENTS.jsonl HELD_OUT.txt [fp8] [moe] [large] [gptq] [sweep] [scaling] [search]
        [default] [workers]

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
    python = HERE.parent / ".venv-llmcompressor/bin/python" if name == "llm_compressor" else sys.executable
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
    folder = with_weights(open_model(model)).folder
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
    model = seeded("7b", blocks=32, width=4096, inner=11008)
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
    """The README's job, with its evidence, against the same job with a file of text and no evaluation."""
    model = fetched(SMOLLM)
    words = [*HYPERQUANT, "recipe=fp8", "gpu=mi355x", f"model={model}"]
    as_typed = partial(measure, "as typed", lambda folder: [*words, f"output_dir={folder}/out"])
    bare = partial(ours, "a file, no evaluation", model, "recipe=fp8", texts=documents(16), seq_len=128)
    yield f"{paired(as_typed, bare)[0]:.2f} times the time of the bare job"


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
        model = scratch / str(blocks)
        model = model if model.exists() else seeded(str(blocks), blocks, width=1024, inner=2816)
        texts = documents(samples, words_each=200)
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


def seeded(name, blocks, width, inner):
    # In a process of its own, since a child's peak memory starts from its parent's.
    call = f"write_llama(Path({str(scratch / name)!r}), {SMOLLM!r}, {blocks}, {width}, {inner})"
    subprocess.run(
        [sys.executable, "-c", f"from pathlib import Path; from seeded_llama import *; {call}"], cwd=HERE, check=True
    )
    return scratch / name


JOBS = {job.__name__: job for job in (fp8, moe, large, gptq, sweep, scaling, search, default, workers)}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("documents", type=Path)
parser.add_argument("held_out", type=Path, help="other text, for the KL divergence after GPTQ")
parser.add_argument("--count", type=int, default=64, help="how many documents the jobs fp8 and sweep calibrate on")
parser.add_argument("--pairs", type=int, default=3, help="of runs, for the jobs moe, gptq, default and workers")
parser.add_argument("jobs", nargs="*", default=list(JOBS), metavar="JOB")
arguments = parser.parse_intermixed_args()
with tempfile.TemporaryDirectory() as name:
    scratch = Path(name)
    for job in arguments.jobs:
        print(job, flush=True)
        for ratio in JOBS[job]():
            print(f"  => {ratio}", flush=True)
