"""Made example-0.3/: what a user of version 0.3.0 has on disk. tests/released/ checks that it all still opens.

It was run once, with commit 6abcc39 and that commit's tests/ on PYTHONPATH. Never run it again with newer code, and
never edit example-0.3/.
"""

import os
import shutil
import tempfile

import tiny
from make_example import HOME, STORED, write_recipes, write_task

from hyperquant.cli import main as hyperquant


def main():
    HOME.mkdir()
    os.chdir(HOME)
    tiny.save_model(HOME / "source", "llama", hidden_size=64, intermediate_size=64, vocab_size=320)
    write_recipes(HOME / "mine")
    write_task(HOME / "tasks")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HYPERQUANT_CACHE"] = cache
        inputs = ["model=source", "task_dir=tasks"]
        static = ["recipe.scheme=fp8", "recipe.kv_cache=fp8"]
        assert hyperquant(["recipe=mine/ours.yaml", *static, "gpu=mi355x", *inputs, "output_dir=run"]) == 0
        grid = ["recipe=mine/team.yaml", "recipe.scheme=mxfp4", "gpu=mi300x,mi350x,mi355x"]
        assert hyperquant(["-m", *grid, *inputs, "output_dir=sweep"]) == 0
    # The libraries' messages name the folders that they are installed in.
    for log in HOME.rglob("hyperquant.log"):
        log.write_text("")
    shutil.move(HOME, STORED.with_name("example-0.3"))


if __name__ == "__main__":
    main()
