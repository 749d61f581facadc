import inspect

import pytest


@pytest.fixture
def calls_to(monkeypatch):
    """calls_to(Class, "method") is a list that gets each later call's arguments by name. The method still runs."""

    def watch(owner, name):
        real = getattr(owner, name)
        calls = []

        def record(*args, **kwargs):
            calls.append(inspect.signature(real).bind(*args, **kwargs).arguments)
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, name, record)
        return calls

    return watch
