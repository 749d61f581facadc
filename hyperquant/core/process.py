"""Whether this process is hyperquant's own command; and, if it is not, leaving it as its owner had it."""

import csv
import gc
import os
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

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
            torch = sys.modules["torch"]
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                restore.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
            # With another default, the same recipe would give other bytes.
            restore.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        yield


@contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
    """Replaces attributes of a library's module or class for a while. Each use has a test in tests/contracts."""
    with ExitStack() as restore:
        for name, value in attributes.items():
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets environment variables for a while, for a library that reads its settings from nowhere else."""
    with ExitStack() as restore:
        for name, value in variables.items():
            if name in os.environ:
                restore.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                restore.callback(os.environ.pop, name, None)
            os.environ[name] = value
        yield
