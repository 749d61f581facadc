"""hyperquant verify DIR [--source ID|DIR] [--json]"""

from dataclasses import asdict

from hyperquant.cli.arguments import parser_for, print_json
from hyperquant.config import catalog
from hyperquant.core.conf import names_in
from hyperquant.core.console import console, inert
from hyperquant.core.errors import Problem, RequestError, RunError
from hyperquant.core.locations import absolute
from hyperquant.core.run_files import MODEL
from hyperquant.jobs.folder import servable
from hyperquant.model.checkpoint import CONFIG
from hyperquant.model.locate import open_model, with_weights
from hyperquant.report.terminal import show_problems


def main(words: list[str]) -> int:
    parser = parser_for("verify", "Check a Quark checkpoint, whoever made it. Exits with 3 if it has faults.")
    parser.add_argument("folder", type=absolute, metavar="DIR", help="the checkpoint, or a run's folder")
    parser.add_argument("--source", metavar="ID|DIR", help="the model that it was made from")
    parser.add_argument("--revision", help="the source's revision on the hub")
    parser.add_argument("--engine", default="vllm", type=str.lower, choices=names_in("engines"))
    parser.add_argument("--gpu", type=str.lower, choices=names_in("gpu"), metavar="NAME")
    parser.add_argument("--tp", default=1, type=int, choices=range(1, 1025), metavar="N")
    arguments = parser.parse_args(words)
    if (file := servable(arguments.folder / MODEL)).is_file():
        fix = "The job that made it has verified it. See that run's report.html."
        raise RequestError(Problem(str(file), "It is not a Quark checkpoint.", fix))
    folder = arguments.folder / MODEL if (arguments.folder / MODEL / CONFIG).is_file() else arguments.folder
    source = with_weights(open_model(arguments.source, arguments.revision)) if arguments.source else None
    gpu = next((gpu for gpu in catalog.gpus() if gpu.name == arguments.gpu), None)

    from hyperquant.formats.quark.check import audit

    found = audit(folder, source, catalog.engine(arguments.engine), arguments.tp, gpu)
    if arguments.json:
        print_json(asdict(found))
    else:
        out = console()
        show_problems(out, found.faults, most=None)
        verdict = "no faults" if found.ok else f"{len(found.faults)} fault{'s' * (len(found.faults) > 1)}"
        out.print(
            f"{inert(folder)}: {verdict} in {found.quantized_layers} quantized layers and the rest.", style="bold"
        )
        for check in found.not_checked:
            out.print(f"Not checked: {inert(check)}.", style="yellow")
    return 0 if found.ok else RunError.exit_code
