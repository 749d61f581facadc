"""hyperquant verify DIR [--source ID|DIR] [--json]"""

from dataclasses import asdict
from pathlib import Path

from hyperquant.cli.arguments import parser_for, print_json
from hyperquant.config import catalog
from hyperquant.core.conf import names_in
from hyperquant.core.console import console, inert
from hyperquant.core.errors import Problem, RequestError, RunError
from hyperquant.core.locations import absolute
from hyperquant.core.run_files import MODEL
from hyperquant.formats import all_formats
from hyperquant.formats.findings import CheckReport
from hyperquant.jobs.folder import servable
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.expansion import expanded
from hyperquant.model.files import CONFIG
from hyperquant.model.locate import open_model, with_weights
from hyperquant.report.terminal import show_problems


def main(words: list[str]) -> int:
    """Verifies the checkpoint that `words` name, prints its faults, and returns the exit code."""
    parser = parser_for("verify", "Check any Quark or compressed-tensors checkpoint. Exits with 3 if it has faults.")
    parser.add_argument("folder", type=absolute, metavar="DIR", help="the checkpoint, or a run's folder")
    parser.add_argument("--source", metavar="ID|DIR", help="the model that it was made from")
    parser.add_argument("--revision", help="the source's revision on the hub")
    parser.add_argument("--engine", default="vllm", type=str.lower, choices=names_in("engines"))
    parser.add_argument("--gpu", type=str.lower, choices=names_in("gpu"), metavar="NAME")
    parser.add_argument("--tp", default=1, type=int, choices=range(1, 1025), metavar="N")
    arguments = parser.parse_args(words)

    folder = _checkpoint_folder(arguments.folder)
    source = None
    if arguments.source:
        source = with_weights(expanded(open_model(arguments.source, arguments.revision)))
    gpu = None
    for profile in catalog.gpus():
        if profile.name == arguments.gpu:
            gpu = profile
            break

    found = _check(folder, source, catalog.engine(arguments.engine), arguments.tp, gpu)
    if arguments.json:
        print_json(asdict(found))
    else:
        out = console()
        show_problems(out, found.faults, most=None)
        faults = _fault_count(len(found.faults))
        out.print(f"{inert(folder)}: {faults} in {found.quantized_layers} quantized layers and the rest.", style="bold")
        for check in found.not_checked:
            out.print(f"Not checked: {inert(check)}.", style="yellow")
    if found.ok:
        return 0
    return RunError.exit_code


def _check(
    folder: Path, source: Checkpoint | None, engine: catalog.Engine, tp: int, gpu: catalog.Gpu | None
) -> CheckReport:
    for export_format in all_formats().values():
        report = export_format.check(folder, source, engine, tp, gpu)
        if report:
            return report
    raise RequestError(
        Problem(
            str(folder),
            "It is not a Quark checkpoint, nor compressed-tensors.",
            "See what it is with `hyperquant inspect`.",
        )
    )


def _checkpoint_folder(folder: Path) -> Path:
    """Returns the export inside a run's folder, and any other folder as it is."""
    export = servable(folder / MODEL)
    if export.is_file():
        fix = "The job that made it has verified it. See that run's report.html."
        raise RequestError(Problem(str(export), "It is not a Quark checkpoint, nor compressed-tensors.", fix))
    if (folder / MODEL / CONFIG).is_file():
        return folder / MODEL
    return folder


def _fault_count(count: int) -> str:
    if count == 0:
        return "no faults"
    if count == 1:
        return "1 fault"
    return f"{count} faults"
