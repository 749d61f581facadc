"""The exit code after Ctrl-C."""

import subprocess
from pathlib import Path

import pytest
from helpers import COMMAND


@pytest.mark.slow
def test_ctrl_c_in_a_librarys_generated_code_is_exit_130_too():
    script = "import hyperquant.cli as c; c.resolve_name = lambda _: exec('raise KeyboardInterrupt'); exit(c.main())"
    Path("interrupted.py").write_text(script)
    assert subprocess.run([COMMAND[0], "-m", "interrupted"], check=False).returncode == 130
