"""hyperquant KEY=VALUE… with no verb: a job, a sweep, or what one of Hydra's flags asks for in their place."""

from argparse import Namespace

from hyperquant.cli.arguments import Parser, with_config_dir
from hyperquant.core.errors import Problem, RequestError, shorten, suggest

INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
CFG_PARTS = ("job", "hydra", "all")
_ONE_CONFIG = "hyperquant has one main config. Choose a recipe with recipe=, and add your own with --config-dir DIR."
_NOT_OFFERED = {
    "--config-name": _ONE_CONFIG,
    "-cn": _ONE_CONFIG,
    "--config-path": _ONE_CONFIG,
    "-cp": _ONE_CONFIG,
    "--experimental-rerun": "To repeat a run, use recipe=RUN/recipe.yaml.",
    "--hydra-help": "`hyperquant --help` lists those that it has.",
}
FLAGS = ("--cfg", "--config-dir", "--help", "--info", "--json", "--multirun", "--package", "--resolve", "--run")


def main(words: list[str]) -> int:
    """Imports only the module that the flags in `words` ask for, runs it, and returns the exit code."""
    flags = parse(words)
    if flags.shell_completion:
        from hyperquant.cli import completion

        return completion.main(flags.overrides)
    if flags.cfg or flags.info:
        from hyperquant.cli import show_config

        return show_config.show(flags)
    from hyperquant.cli import quantize

    if flags.multirun:
        return quantize.sweep(flags.overrides)
    return quantize.one_job(flags.overrides)


def parse(words: list[str]) -> Namespace:
    """Returns the flags of a job or a sweep, with its other words and its --config-dir under `overrides`."""
    completed: list[str] = []
    for word in words:
        flag, equals, _ = word.partition("=")
        if flag in _NOT_OFFERED:
            raise RequestError(Problem(flag, "hyperquant does not have this flag of Hydra's.", _NOT_OFFERED[flag]))
        # In `--info recipe=fp8`, argparse would take the override for the topic.
        if completed[-1:] in (["--info"], ["-i"]) and (equals or word.startswith("~")):
            completed.append("all")
        completed.append(word)

    parser = Parser("hyperquant", add_help=False, allow_abbrev=False)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--run", "-r", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--shell-completion", "-sc", action="store_true")
    parser.add_argument("--cfg", "-c", choices=CFG_PARTS)
    parser.add_argument("--package", "-p")
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=INFO_TOPICS)
    parser.add_config_dir()
    flags, others = parser.parse_known_args(completed)
    for word in others:
        if word.startswith("-"):
            message = "There is no such flag. Settings are written as KEY=VALUE, with no dashes, as in gpu=mi300x."
            raise RequestError(Problem(shorten(word), message, suggest(word.partition("=")[0], FLAGS)))
    _require_one_purpose(flags)
    flags.overrides = with_config_dir(others, flags.config_dir)
    return flags


def _require_one_purpose(flags: Namespace) -> None:
    purposes = {
        "--run": flags.run,
        "--multirun": flags.multirun,
        "--cfg": flags.cfg,
        "--info": flags.info,
        "--shell-completion": flags.shell_completion,
    }
    given = [flag for flag, is_given in purposes.items() if is_given]
    if len(given) > 1:
        raise RequestError(Problem(given[1], f"It cannot be combined with {given[0]}.", "Keep one of them."))
    for flag, is_given in (("--package", flags.package), ("--resolve", flags.resolve)):
        if is_given and not flags.cfg:
            raise RequestError(Problem(flag, "It only changes what --cfg prints.", "Add --cfg job."))
    if flags.json and (flags.cfg or flags.info or flags.shell_completion):
        fix = "Leave out --json, or use `hyperquant plan --json`."
        raise RequestError(Problem(given[0], "It prints no JSON.", fix))
