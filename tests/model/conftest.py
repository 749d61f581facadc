import shutil

import pytest


@pytest.fixture(scope="session")
def plain_adapter(model, tmp_path_factory):
    from adapters import save_adapter  # peft takes long to import, and most tests here do without it.

    return save_adapter(tmp_path_factory.mktemp("plain"), model("llama"))


@pytest.fixture
def adapter(plain_adapter, tmp_path):
    """An adapter of the tiny llama, which a test may change."""
    return shutil.copytree(plain_adapter, tmp_path / "adapter")
