"""hyperquant KEY=VALUE… with no verb: a job, a sweep, or what one of Hydra's flags asks for in their place."""

from hyperquant.cli import hydra_flags


def main(words: list[str]) -> int:
    """Imports only the module that the flags in `words` ask for, runs it, and returns the exit code."""
    flags = hydra_flags.parse(words)
    if flags.shell_completion:
        from hyperquant.cli import completion

        return completion.main(flags.overrides)
    if flags.cfg or flags.info:
        from hyperquant.cli import show_config

        return show_config.show(flags)
    if flags.multirun:
        from hyperquant.cli import sweep

        return sweep.main(flags.overrides)
    from hyperquant.cli import quantize

    return quantize.main(flags.overrides)
