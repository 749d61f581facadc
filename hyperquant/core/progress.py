"""Tells the user what a job is doing, and keeps its warnings and timings."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from rich import progress
from rich.console import Console
from rich.text import Text

from hyperquant.core.console import console, inert
from hyperquant.core.units import in_time

_SECONDS_BETWEEN_LINES = 30

Work = Literal["quantizing", "sampling", "fidelity", "whole model", "tasks"]


class Progress:
    """Prints a job's messages, by default on stderr, and keeps its warnings and the seconds that each stage took."""

    def __init__(self, out: Console | None = None) -> None:
        self.console = out or console(stderr=True)
        self.warnings: list[str] = []
        self.seconds: dict[str, float] = {}
        self.current_stage = "Starting"
        self.work: Work | None = None
        """What takes the memory in the stage that is running, or has failed."""

    def say(self, message: str) -> None:
        """Print a message."""
        self.console.print(inert(message))

    def warn(self, message: str) -> None:
        """Print a warning, and keep it for the result. One that was given before is not repeated."""
        if message in self.warnings:
            return
        self.warnings.append(message)
        self.console.print(Text.assemble(("warning ", "yellow"), inert(message)))

    @contextmanager
    def stage(self, name: str, steps: int | None = None, work: Work | None = None) -> Iterator[Callable[[], None]]:
        """Show and time the stage `name`, and yield the function to call after each of its `steps`."""
        name = inert(name)
        self.current_stage = name
        outer_work, self.work = self.work, work or self.work
        started = time.monotonic()
        last_line = started
        bar = self._new_bar()
        task = bar.add_task(name, total=steps)

        stepped_at: list[float] = []

        def step() -> None:
            nonlocal last_line
            bar.advance(task)
            stepped_at.append(now := time.monotonic())
            # A CI log or a batch job has no bar, but should still show signs of life.
            if bar.disable and now - last_line > _SECONDS_BETWEEN_LINES:
                last_line, done = now, len(stepped_at)
                line = f"  {name}: {done} of {steps}"
                # The first step may have waited for another stage, so the pace is that of the others.
                if steps and 1 < done < steps:
                    line += f", about {in_time((now - stepped_at[0]) / (done - 1) * (steps - done))} left"
                self.console.print(line)

        with bar:
            yield step
        self.work = outer_work
        elapsed = time.monotonic() - started
        self.seconds[name] = round(self.seconds.get(name, 0) + elapsed, 2)
        self.console.print(Text.assemble(("done ", "green"), name, (f"  {elapsed:.1f} s", "dim")))

    def _new_bar(self) -> progress.Progress:
        return progress.Progress(
            progress.SpinnerColumn(),
            "{task.description}",
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            console=self.console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=4,
            disable=not self.console.is_terminal,
        )
