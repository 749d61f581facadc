"""What a log with no terminal says of a stage."""

import io

from rich.console import Console

from hyperquant.core import progress


def test_the_time_left_goes_by_the_steps_after_the_first(monkeypatch):
    clock, log = [0], io.StringIO()
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    with progress.Progress(Console(file=log)).stage("Quantizing", 12) as step:
        for seconds in (5000, 60, 60):
            clock[0] += seconds
            step()
    assert log.getvalue().splitlines()[:3] == [
        "  Quantizing: 1 of 12",
        "  Quantizing: 2 of 12, about 10 min left",
        "  Quantizing: 3 of 12, about 9 min left",
    ]
