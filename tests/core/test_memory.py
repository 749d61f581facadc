"""In a container, a job has its limit and not the host's memory."""

from pathlib import Path

import psutil
import pytest

from hyperquant.core import memory
from hyperquant.planning.machine import this_machine


@pytest.mark.parametrize(("says", "limit"), [("1073741824\n", 2**30), ("max\n", None), (str(2**63 - 4096), None)])
def test_the_plan_and_the_job_go_by_a_containers_limit(says, limit, monkeypatch):
    Path("memory.max").write_text(says)
    monkeypatch.setattr(memory, "_LIMITS", (Path("memory.max"), Path("missing")))
    expected = limit or psutil.virtual_memory().total
    assert this_machine("cpu").memory_bytes == expected
    assert memory.available_memory() < expected
