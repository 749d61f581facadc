"""Other programs that hyperquant starts: why they failed, and how they are ended."""

import signal
import subprocess
import time

import psutil
import pytest

from hyperquant.core.programs import cause_in, running
from hyperquant.jobs.sweep.launch import Child, run_child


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


def start_a_server(_folder):
    with running(["sleep", "600"]):
        pytest.fail("The signal was lost.")


def start_a_sweep_job(folder):
    run_child(Child("job", ["--version"]), [], folder)


@pytest.mark.parametrize("start", [start_a_server, start_a_sweep_job])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_just_as_a_program_starts_still_ends_it(start, number, monkeypatch, tmp_path):
    started = []

    class Signalled(subprocess.Popen):
        def __init__(self, *args, **keywords):
            super().__init__(*args, **keywords)
            started.append(self)
            signal.raise_signal(number)

    monkeypatch.setattr(subprocess, "Popen", Signalled)
    usual_handler = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            start(tmp_path)
        assert started[0].wait(5) == -signal.SIGTERM
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, usual_handler)
        started[0].kill()
