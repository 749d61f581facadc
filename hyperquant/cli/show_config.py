"""hyperquant KEY=VALUE… --cfg job|hydra|all, and --info. Hydra's own code prints both."""

import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO

from hydra.core.hydra_config import HydraConfig

from hyperquant.config.compose import hydra_for
from hyperquant.core.console import inert, write_plain
from hyperquant.core.errors import Problem, RequestError, shorten


def show(flags: Namespace) -> int:
    """Prints what the parsed `flags` ask to see of the config, runs nothing, and returns the exit code."""
    printed = StringIO()
    with hydra_for(flags.overrides) as (hydra, words), _printing_to(printed):
        if flags.info:
            hydra.show_info(flags.info, "config", words)
        else:
            try:
                hydra.show_cfg("config", words, flags.cfg, flags.package, flags.resolve)
            except SystemExit as error:
                message = f"{shorten(flags.package)} is not in the config, or it is null."
                raise RequestError(Problem("--package", message, "Leave it out, to see every key.")) from error
    write_plain(inert(printed.getvalue()), end="")
    return 0


@contextmanager
def _printing_to(printed: StringIO) -> Iterator[None]:
    """Hydra expects to end the process afterwards, so it leaves its logging and its config behind."""
    root = logging.getLogger()
    handlers = root.handlers
    level = root.level
    earlier_config = HydraConfig.instance().cfg
    root.handlers = []
    try:
        with redirect_stdout(printed), redirect_stderr(StringIO()):
            yield
    finally:
        root.handlers = handlers
        root.setLevel(level)
        HydraConfig.instance().cfg = earlier_config
