"""hyperquant -m KEY=A,B …"""

from hyperquant.core.console import console, inert
from hyperquant.jobs.sweep.sweep import Sweep
from hyperquant.report.comparison import show_comparison


def main(words: list[str]) -> int:
    """Runs every combination of the overrides in `words`, prints the comparison, and returns the exit code."""
    overrides = [word for word in words if word not in ("-m", "--multirun")]
    sweep = Sweep(overrides, console(stderr=True))
    rows, exit_code = sweep.run()
    show_comparison(console(), rows)
    console().print(f"\nReport: {inert(sweep.report)}")
    return exit_code
