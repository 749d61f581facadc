"""hyperquant inspect ID|DIR|FILE.gguf [--json]"""

from dataclasses import asdict
from textwrap import shorten

from hyperquant.cli.arguments import parser_for, print_json
from hyperquant.core.console import console, inert
from hyperquant.core.locations import absolute
from hyperquant.core.run_files import MODEL
from hyperquant.core.units import in_bytes
from hyperquant.formats.summary import Summary, summarize, summarize_gguf
from hyperquant.model.checkpoint import CONFIG
from hyperquant.model.locate import open_model
from hyperquant.report.text import table


def main(words: list[str]) -> int:
    parser = parser_for("inspect", "Describe a model from its headers, with no weights read.")
    parser.add_argument("model", metavar="ID|DIR|FILE.gguf")
    arguments = parser.parse_args(words)
    path = absolute(arguments.model)
    path = next((path / MODEL).glob("*.gguf"), path)
    if path.suffix.lower() == ".gguf" and not path.is_dir():
        summary = summarize_gguf(path)
    else:
        folder = path.parent if path.suffix == ".safetensors" and path.is_file() else path / MODEL
        summary = summarize(open_model(str(folder) if (folder / CONFIG).is_file() else arguments.model))
    if arguments.json:
        print_json(asdict(summary))
    else:
        _show(summary)
    return 0


def _show(summary: Summary) -> None:
    facts = {
        "architecture": summary.architecture,
        "parameters": summary.parameters,
        "layers": summary.layers,
        "context": summary.context,
        "embedding size": summary.embedding_size,
        "vocabulary size": summary.vocabulary_size,
        "quantization": summary.quantization or "none",
        "bits a weight": summary.bits_per_weight,
        "size": in_bytes(summary.size_bytes),
    }
    out = console()
    out.print(f"{inert(summary.name)} ({summary.format})\n", style="bold")
    shown = {key: f"{v:,}" if isinstance(v, int) else "unknown" if v is None else v for key, v in facts.items()}
    metadata = {key: shorten(str(value), 90, placeholder=" …") for key, value in summary.metadata.items()}
    tensors: list[list[object]] = [
        [t.pattern, t.dtype, list(t.shape), t.count, in_bytes(t.bytes)] for t in summary.tensors
    ]
    for part in (
        table(["", ""], [[*item] for item in shown.items()]),
        table(["tensors", "dtype", "shape", "count", "size"], tensors, numeric_from=3),
        table(["metadata", ""], [[*item] for item in metadata.items()]),
    ):
        out.print(part, "", soft_wrap=False)
