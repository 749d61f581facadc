"""Runs inside an engine's venv. The engine is imported once, and each request gets a fresh copy of the process."""

import gc
import json
import os
import sys
import traceback
from pathlib import Path


def serve(tasks):
    """Answers each line of input, a JSON request that names one of these tasks, in a forked child."""
    gc.freeze()  # Or each child would copy all that was imported, as it collects garbage.
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            _answer(tasks, **json.loads(line))
        os.waitpid(child, 0)
        print("answered", flush=True)


def _answer(tasks, task, log, answer, **arguments):
    def reply(content):
        Path(answer).write_text(json.dumps(content))
        os._exit(0)

    with Path(log).open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    try:
        tasks[task](**arguments, reply=reply)
    except BaseException:
        traceback.print_exc()
    os._exit(1)
