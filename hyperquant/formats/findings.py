"""What checking an export finds, in any format."""

from dataclasses import dataclass

from hyperquant.core.errors import Problem, RunError

REQUANTIZE = "Quantize the model again."
RUNS_AS_THE_SOURCE = "that it computes what the source does, in a forward pass"


class FaultyExport(RunError):
    """Verification found faults in what was made."""


@dataclass(frozen=True)
class Verification:
    """What comparing an export with its source found. A sound export has no faults."""

    faults: tuple[Problem, ...]
    layer_errors: dict[str, float]
    """The relative error of each layer's weights, where they can be compared with the source's."""

    def __add__(self, other: "Verification") -> "Verification":
        return Verification(self.faults + other.faults, self.layer_errors | other.layer_errors)


@dataclass(frozen=True)
class CheckReport:
    """What `hyperquant verify` found in a checkpoint, and the checks that it could not make."""

    ok: bool
    faults: tuple[Problem, ...]
    not_checked: tuple[str, ...]
    quantized_layers: int
