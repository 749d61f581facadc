"""hyperquant inspect ID|DIR|FILE.gguf [--json]"""

from dataclasses import asdict, replace
from textwrap import shorten

from hyperquant.cli.arguments import parser_for
from hyperquant.cli.json_output import print_json
from hyperquant.core.console import console, inert
from hyperquant.core.locations import absolute
from hyperquant.core.run_files import MODEL
from hyperquant.core.units import in_bytes
from hyperquant.formats import all_formats
from hyperquant.formats.summary import Summary
from hyperquant.jobs.folder import servable
from hyperquant.model.files import CONFIG
from hyperquant.report.text import table

_ADAPTER = "PEFT adapter"


def main(words: list[str]) -> int:
    """Describes the model that `words` name, and returns the exit code."""
    parser = parser_for("inspect", "Describe a model from its headers, with no weights read.")
    parser.add_argument("model", metavar="ID|DIR|FILE.gguf")
    arguments = parser.parse_args(words)
    summary = _summary_of(arguments.model)
    if arguments.json:
        print_json(asdict(summary))
    else:
        _show(summary)
    return 0


def _summary_of(name: str) -> Summary:
    model = _model_meant(name)
    # The default format comes last, since it describes any model in safetensors.
    for export_format in reversed(all_formats().values()):
        summary = export_format.describe(model)
        if summary and "peft_type" in summary.metadata:
            return replace(summary, format=_ADAPTER, architecture=None)
        if summary:
            return summary
    raise AssertionError(f"No format describes {model}")


def _model_meant(name: str) -> str:
    """`name` may be a hub id, a model's folder or file, one of its shards, or a run's folder."""
    path = absolute(name)
    export = servable(path / MODEL)
    if (path / MODEL / CONFIG).is_file():
        return str(path / MODEL)
    if export.is_file():
        return str(export)
    if path.suffix == ".safetensors" and path.with_name(CONFIG).is_file():
        return str(path.parent)
    return name


def _show(summary: Summary) -> None:
    tensors: list[list[object]] = [
        [group.pattern, group.dtype, list(group.shape), group.count, in_bytes(group.bytes)] for group in summary.tensors
    ]
    metadata: list[list[object]] = [
        [key, shorten(str(value), 90, placeholder=" …")] for key, value in summary.metadata.items()
    ]
    out = console()
    out.print(f"{inert(summary.name)} ({summary.format})\n", style="bold")
    out.print(table(["", ""], _fact_rows(summary)), "", soft_wrap=False)
    out.print(table(["tensors", "dtype", "shape", "count", "size"], tensors, numeric_from=3), "", soft_wrap=False)
    out.print(table(["metadata", ""], metadata), "", soft_wrap=False)


def _fact_rows(summary: Summary) -> list[list[object]]:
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
    if summary.format == _ADAPTER:
        facts = {
            "kind": str(summary.metadata["peft_type"]),
            "base": summary.metadata.get("base_model_name_or_path"),
            "parameters": summary.parameters,
            "size": in_bytes(summary.size_bytes),
        }
    for name, value in facts.items():
        if isinstance(value, int):
            facts[name] = f"{value:,}"
    return [[name, "unknown" if value is None else value] for name, value in facts.items()]
