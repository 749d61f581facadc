"""hyperquant verify DIR [--source ID|DIR] [--json]"""

from dataclasses import asdict

from hyperquant.cli.arguments import parser_for
from hyperquant.cli.json_output import print_json
from hyperquant.config import gpu_profiles
from hyperquant.core.conf import names_in
from hyperquant.core.console import console, inert
from hyperquant.core.errors import RunError
from hyperquant.core.locations import absolute
from hyperquant.jobs.check import check_checkpoint, checkpoint_folder
from hyperquant.model.locate import open_model
from hyperquant.report.terminal import show_problems


def main(words: list[str]) -> int:
    """Verifies the checkpoint that `words` name, prints its faults, and returns the exit code."""
    parser = parser_for("verify", "Check any Quark or compressed-tensors checkpoint. Exits with 3 if it has faults.")
    parser.add_argument("folder", type=absolute, metavar="DIR", help="the checkpoint, or a run's folder")
    parser.add_argument("--source", metavar="ID|DIR", help="the model that it was made from")
    parser.add_argument("--revision", help="the source's revision on the hub")
    parser.add_argument("--base-model", metavar="ID|DIR", help="if the source is an adapter, its base")
    parser.add_argument("--base-revision", help="that base's revision on the hub")
    parser.add_argument("--engine", default="vllm", type=str.lower, choices=names_in("engines"))
    parser.add_argument("--gpu", metavar="NAME", help="the GPU that will serve it")
    parser.add_argument("--tp", default=1, type=int, choices=range(1, 1025), metavar="N")
    parser.add_config_dir()
    arguments = parser.parse_args(words)

    config_dir = gpu_profiles.config_folder(arguments.config_dir)
    gpu = None
    if arguments.gpu is not None:
        gpu = gpu_profiles.load(arguments.gpu, config_dir)
    folder = checkpoint_folder(arguments.folder)
    source = None
    if arguments.source:
        source = open_model(arguments.source, arguments.revision, arguments.base_model, arguments.base_revision)
    found = check_checkpoint(folder, source, arguments.engine, arguments.tp, gpu)
    if arguments.json:
        print_json(asdict(found))
    else:
        out = console()
        show_problems(out, found.faults, most=None)
        faults = {0: "no faults", 1: "1 fault"}.get(len(found.faults), f"{len(found.faults)} faults")
        out.print(f"{inert(folder)}: {faults} in {found.quantized_layers} quantized layers and the rest.", style="bold")
        for check in found.not_checked:
            out.print(f"Not checked: {inert(check)}.", style="yellow")
    if found.ok:
        return 0
    return RunError.exit_code
