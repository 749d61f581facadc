"""The commands of the README and the tutorial, run in order and word for word, with tiny models on a local hub.

Commands are in blocks marked `sh`, and their output in blocks marked `text`. A command must exit with 0, unless its
line ends with a comment such as `# exits with 2`.
"""

import re
import subprocess
from pathlib import Path

import datasets
import local_hub
import pytest
from helpers import ROOT, bytes_in

PAGES = ["README.md", "docs/tutorial.md"]
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "granitemoe",
    "ibm-granite/granite-4.0-h-small": "granitemoehybrid",
}
# How each command that cannot run here starts, and why it cannot.
NOT_RUN = {
    "make ": "It installs packages.",
    "pip install ": "It installs packages.",
    "hyperquant setup llamacpp": "It installs llama.cpp.",
    "hyperquant bench ": "It needs a serving engine.",
    "hyperquant evaluate int4 export_url=": "It needs a running server.",
    "curl ": "It needs a running server.",
}
# These jobs cannot run here either, but the plan must accept their words.
ONLY_PLANNED = {
    "hyperquant recipe=gguf_": "It needs llama.cpp.",
    "hyperquant recipe=granite_fp8 ": "It needs the hub's data sets.",
}


def commands_in(page):
    """Each command of the page, with its continued lines joined."""
    blocks = re.findall(r"^ *```(\w*)\n(.*?)^ *```", (ROOT / page).read_text(), flags=re.MULTILINE | re.DOTALL)
    commands = []
    for language, block in blocks:
        assert language in ("sh", "text"), f"Mark this block of {page} as sh or as text:\n{block}"
        if language == "sh":
            commands += [line.strip() for line in block.replace("\\\n", "").splitlines() if line.strip()]
    return commands


def words_of(command, assignments):
    """The words that bash makes of a command, after these assignments of variables."""
    script = "\n".join(["set -eu", *assignments, f"printf '%s\\0' {command}"])
    return subprocess.check_output(["bash", "-c", script], text=True).split("\0")[:-1]


@pytest.fixture
def hub(model, monkeypatch, tmp_path_factory):
    """A hub on which the pages' models are tiny ones, for this process and for those that a command starts."""
    home = tmp_path_factory.mktemp("home")
    with local_hub.serving(monkeypatch, home) as served:
        monkeypatch.setenv("HF_ENDPOINT", served.url)
        monkeypatch.setenv("HF_HOME", str(home))
        monkeypatch.setenv("HF_HUB_CACHE", str(home / "hub"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setenv("HF_TOKEN", "hf_for_the_local_hub")
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", home / "datasets")
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        for name, model_type in MODELS.items():
            served.publish(name, bytes_in(model(model_type)))
        yield served


@pytest.mark.slow
@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("page", PAGES)
def test_the_commands_run_as_they_are_written(page, cli):
    assert list(Path().iterdir()) == []
    assignments = []
    for command in commands_in(page):
        if re.fullmatch(r"\w+=\S+", command):
            assignments.append(command)
            continue
        if command.startswith(tuple(NOT_RUN)):
            continue
        program, *words = words_of(command, assignments)
        if command.startswith(tuple(ONLY_PLANNED)):
            words.insert(0, "plan")
        stated = re.search(r"# exits with (\d+)$", command)
        expected = int(stated[1]) if stated else 0
        if program == "hyperquant":
            done = cli(*words)
            assert done.code == expected, f"{command}\n{done.out}{done.err}"
        else:
            assert subprocess.run([program, *words], check=False).returncode == expected, command


def test_each_exception_is_for_a_command_that_the_pages_have():
    commands = [command for page in PAGES for command in commands_in(page)]
    for start in NOT_RUN | ONLY_PLANNED:
        assert any(command.startswith(start) for command in commands), start
