"""Serves a source and each of its runs in vLLM, and judges every server as the export of every run.

    python benchmarks/servers.py RUN RUN… --vllm .venv-vllm/bin/vllm

The runs are for gpu=cpu. Each cell has the three figures of docs/serving.md, as multiples of the twin's: the server's
distance from the export, its distance from the source, and the share of the export's error that it shows.
"""

import argparse
import os
from contextlib import ExitStack
from pathlib import Path

import hyperquant.jobs.stages  # noqa: F401 (Quark must be imported before torch)
from hyperquant.cli.finished_run import read_run
from hyperquant.core.console import console
from hyperquant.core.progress import Progress
from hyperquant.evaluate import server_check
from hyperquant.formats import format_named
from hyperquant.jobs.planner import judge
from hyperquant.runtime.context import JobContext
from hyperquant.serve.server import describe_server, serving
from hyperquant.text.general import probe

ON_A_CPU = "--enforce-eager,--kv-cache-memory-bytes,200000000,--gpu-memory-utilization,0.1,--max-model-len,1024"


def exporter_of(run, vllm, cleanup):
    """What runs the source and the export of the run in this folder."""
    request, _ = read_run(run, [f"engine_path={vllm}", f"engine_args=[{ON_A_CPU}]"], (), None)
    plan = judge(request).plan
    export_format = format_named(plan.recipe.format.name)
    context = cleanup.enter_context(JobContext(plan, Progress(console(stderr=True)), run, export_format.run_source))
    context.fetch_source()
    return export_format.exporter(context, context.plan)


def served(exporter, folder, samples, quantized):
    """The log-probabilities of vLLM, while it serves the model in this folder."""
    with serving(exporter.plan.request, folder, quantized) as url:
        return server_check.served_logprobs(describe_server(url), samples, exporter.context.tokenizer)


def cell(check):
    figures = check.figures
    ratios = [
        figures.server_from_export / figures.noise,
        figures.server_from_source / figures.least_from_source * server_check._LEAST_SHARE_OF_THE_DISTANCE,
        figures.error_shown / figures.least_error_shown * server_check._LEAST_SHARE_OF_THE_TWINS,
    ]
    return f"{', '.join(f'{ratio:.2f}' for ratio in ratios)}: {check.holds}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=lambda name: Path(name).resolve())
    parser.add_argument("--vllm", default="vllm")
    arguments = parser.parse_args()
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"

    with ExitStack() as cleanup:
        exporters = {run: exporter_of(run, arguments.vllm, cleanup) for run in arguments.runs}
        first = exporters[arguments.runs[0]]
        samples = probe(first.context.tokenizer, server_check._SAMPLES, server_check._TOKENS_IN_A_SAMPLE)
        servers = {"the source": served(first, first.plan.source.path("."), samples, quantized=False)}
        for run, exporter in exporters.items():
            servers[run.name] = served(exporter, run / "model", samples, quantized=True)

        print(f"| Export | Noise | {' | '.join(servers)} |\n|{'---|' * (2 + len(servers))}")
        for run, exporter in exporters.items():
            expected = server_check.expected_logprobs(exporter, run / "model", samples, lambda: None)
            checks = [server_check.judge_logprobs(logprobs, *expected) for logprobs in servers.values()]
            print(f"| {run.name} | {checks[0].figures.noise:.3f} | {' | '.join(map(cell, checks))} |", flush=True)


if __name__ == "__main__":
    main()
