"""python -m hyperquant.runtime.speed_probe DEVICE: prints how fast this machine does what a job spends its time on.

A plan runs this as a program of its own, since it imports no torch itself.
"""

import json
import sys
import time
from collections.abc import Callable

import torch
from torch.nn import functional

from hyperquant.core.memory import reuse_freed_memory
from hyperquant.runtime.cpu_products import fast_cpu_linear

_SECONDS_FOR_EACH = 0.06


def measure(device: torch.device) -> dict[str, float]:
    """Returns the seconds that one of each kind of step takes on this device."""
    side = 1024 if device.type == "cpu" else 8192
    wide = torch.randn(side, side, device=device)
    narrow, few = wide.bfloat16(), wide[0, :8].clone()

    def seconds(work: Callable[[], object]) -> float:
        """The best of several tries, since other programs may disturb some."""
        times: list[float] = []
        while len(times) < 3 or sum(times[1:]) < _SECONDS_FOR_EACH:
            started = time.perf_counter()
            work()
            few.cpu()  # A GPU has then finished.
            times.append(time.perf_counter() - started)
        return min(times)

    with fast_cpu_linear():
        return {
            "product": seconds(lambda: functional.linear(narrow, narrow)) / side**3,
            "wide_product": seconds(lambda: wide @ wide) / side**3,
            "value": seconds(lambda: narrow.float().mul_(3).round_().clamp_(-8, 7).bfloat16()) / side**2,
            "call": seconds(lambda: [few + 1 for _ in range(100)]) / 100,
        }


if __name__ == "__main__":
    reuse_freed_memory()
    on_all_cores = measure(torch.device(sys.argv[1]))
    # On a busy machine, threads mostly wait for each other, which says nothing of a later job.
    torch.set_num_threads(1)
    on_one_core = measure(torch.device(sys.argv[1]))
    sys.stdout.write(json.dumps({step: min(seconds, on_one_core[step]) for step, seconds in on_all_cores.items()}))
