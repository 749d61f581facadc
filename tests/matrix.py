"""Keeps the wider part of a test's cases out of the default run."""

import pytest


def wider(*cases):
    """These cases, marked so that only `make test-engines` runs them. A case with several arguments is a tuple."""
    marked = []
    for case in cases:
        arguments = case if isinstance(case, tuple) else (case,)
        marked.append(pytest.param(*arguments, marks=pytest.mark.long))
    return marked
