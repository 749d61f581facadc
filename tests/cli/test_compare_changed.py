"""`compare` looks at each export as it is now."""

import json
import shutil
from pathlib import Path

import pytest


@pytest.mark.slow
def test_an_export_that_changed_after_it_was_verified_is_not_recommended(quantized, cli):
    def is_recommended():
        [row] = json.loads(cli("compare", "run", "--json").out)
        return row["recommended"]

    shutil.copytree(quantized().run_folder, "run")
    assert is_recommended()
    Path("run/model/config.json").write_text("{}")
    assert not is_recommended()
    shutil.rmtree("run/model")
    assert is_recommended()
