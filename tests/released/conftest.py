"""What the releases promised their users. These tests use only the command and the public names."""

import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).parent.parent / "stored" / "format-1" / "example"
MADE_IN = b"/srv/example"


@pytest.fixture
def stored():
    """The files as the release wrote them, which no test may change."""
    return STORED


@pytest.fixture
def home(stored, tmp_path, monkeypatch):
    """A copy of the stored files, as if they had been made there. It is the current folder."""
    folder = tmp_path.resolve() / "example"
    shutil.copytree(stored, folder)
    for path in folder.rglob("*"):
        if path.is_file() and path.suffix != ".safetensors":
            path.write_bytes(path.read_bytes().replace(MADE_IN, bytes(folder)))
    monkeypatch.chdir(folder)
    return folder
