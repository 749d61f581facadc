"""hyperquant KEY=VALUE… --cfg job|hydra|all, and --info. Hydra's own code prints both."""

import logging
from argparse import Namespace
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from io import StringIO

from hydra.core.hydra_config import HydraConfig

from hyperquant.config.compose import hydra_for
from hyperquant.core.console import inert, write_plain
from hyperquant.core.errors import Problem, RequestError, shorten
from hyperquant.core.process import replaced


def show(flags: Namespace) -> int:
    """Prints what the parsed `flags` ask to see of the config, runs nothing, and returns the exit code."""
    printed = StringIO()
    with hydra_for(flags.overrides) as (hydra, words), ExitStack() as restore:
        # Hydra expects to end the process afterwards, so it leaves its logging and its config behind.
        restore.callback(logging.root.setLevel, logging.root.level)
        restore.enter_context(replaced(logging.root, handlers=[]))
        restore.enter_context(replaced(HydraConfig.instance(), cfg=HydraConfig.instance().cfg))
        restore.enter_context(redirect_stdout(printed))
        restore.enter_context(redirect_stderr(StringIO()))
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
