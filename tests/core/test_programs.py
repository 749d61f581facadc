"""Other programs that hyperquant starts: why they failed, and how they are ended."""

import time

import psutil
import pytest

from hyperquant.core.programs import cause_in, running


@pytest.mark.parametrize(
    "line", ["error loading model: unknown architecture", "error: invalid argument: --x", "KeyError: 'router'"]
)
def test_the_cause_is_the_first_error_in_a_log(line):
    assert cause_in(f"loading, with no error so far\nE main: {line}\nRuntimeError: exiting\n") == line


@pytest.mark.slow
def test_ctrl_c_ends_a_program_and_its_workers_even_if_they_ignore_it():
    def interrupted():
        with running(["sh", "-c", "(trap '' TERM; exec sleep 600) & echo $!; wait"]) as (process, printed):
            while not printed():
                time.sleep(0.05)
            started.extend([psutil.Process(process.pid), psutil.Process(int(printed()))])
            raise KeyboardInterrupt

    started = []
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(started, timeout=2)[1])
