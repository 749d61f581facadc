"""Whether this process is hyperquant's own command; and, if it is not, leaving it as its owner had it."""

import csv
import gc
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

is_ours = False
"""If so, a shortcut that would change a library for its other users harms nobody."""


@contextmanager
def callers_state() -> Iterator[None]:
    """Restores the process-wide settings that a job or its libraries change, in those libraries that are imported."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(csv.field_size_limit, csv.field_size_limit())
        if not is_ours and gc.get_freeze_count() == 0:
            restore.callback(gc.unfreeze)
        if "numpy" in sys.modules:
            numpy = sys.modules["numpy"]
            restore.callback(numpy.random.set_state, numpy.random.get_state())
        if "torch" in sys.modules:
            _keep_torch_state(sys.modules["torch"], restore)
        yield


def _keep_torch_state(torch: Any, restore: ExitStack) -> None:
    restore.callback(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_initialized():
        restore.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
    # With another default, the same recipe would give other bytes.
    restore.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float32)
