import pytest


@pytest.fixture(scope="session")
def searched(quantized):
    return lambda source, *words: quantized(source, "allow_emulated=false", *words, recipe="auto")
