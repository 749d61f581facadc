"""The error of a run that has started, and so has a folder and a result."""

from hyperquant.core.errors import Problem, RunError
from hyperquant.core.result import Result


class FailedRun(RunError):
    """A RunError that also tells how far the run had come."""

    def __init__(self, *problems: Problem, result: Result | None = None) -> None:
        super().__init__(*problems)
        self.result = result
