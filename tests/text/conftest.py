import json
from pathlib import Path

import pytest

from hyperquant.config.schema import Calibration
from hyperquant.text.sources import TextSource, read_corpus


@pytest.fixture
def corpus():
    """corpus("a.csv", content, column="body") writes the file and reads it. A list is written as JSON lines."""

    def read(name, content=None, **choice):
        path = Path(name).resolve()
        if isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        if isinstance(content, str):
            content = content.encode()
        if content is not None:
            path.write_bytes(content)
        return read_corpus(TextSource("calibration", str(path), Calibration(**choice)))

    return read
