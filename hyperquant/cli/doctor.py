"""hyperquant doctor [LOG]"""

from dataclasses import asdict
from pathlib import Path

from rich.text import Text

from hyperquant.cli.arguments import parser_for
from hyperquant.cli.json_output import print_json
from hyperquant.core.console import console, inert
from hyperquant.core.diagnosis import diagnose
from hyperquant.core.errors import Problem, RequestError, RunError, first_line, shorten
from hyperquant.core.locations import absolute
from hyperquant.core.run_files import LOG
from hyperquant.jobs.doctor import check_machine

_COLOURS = {"ok": "green", "note": "yellow", "problem": "bold red"}
_TAIL_BYTES = 200_000


def main(words: list[str]) -> int:
    """Checks this machine, or explains the log that `words` name, and returns the exit code."""
    purpose = "Check this machine, or explain a saved error. Exits with 3 if it finds a problem here."
    parser = parser_for("doctor", purpose)
    parser.add_argument("log", nargs="?", type=absolute, metavar="LOG", help="a log, or a run's folder")
    arguments = parser.parse_args(words)
    if not arguments.log:
        return _check_this_machine(arguments.json)

    text = _read_tail(arguments.log)
    known = diagnose(text)
    if arguments.json:
        print_json(known and {"stage": known.where, "cause": known.message, "fix": known.fix})
    elif known:
        console().print(f"Stage: {known.where}\nCause: {known.message}\nFix:   {known.fix}")
    else:
        last_line = "".join(text.strip().splitlines()[-1:])
        console().print(f"No known error is in this log. It ends with: {inert(shorten(last_line, 300))}")
    return 0


def _check_this_machine(as_json: bool) -> int:
    findings = []
    exit_code = 0
    # Some checks are slow, so each finding is printed as it comes.
    for finding in check_machine():
        findings.append(asdict(finding))
        if finding.status == "problem":
            exit_code = RunError.exit_code
        if not as_json:
            status = (f"{finding.status:8}", _COLOURS[finding.status])
            subject = (f"{finding.subject:14}", "bold")
            console().print(Text.assemble(status, subject, inert(finding.detail)))
            if finding.fix:
                console().print(f"{'':22}{finding.fix}", style="cyan")
    if as_json:
        print_json(findings)
    return exit_code


def _read_tail(log: Path) -> str:
    if log.is_dir():
        log = log / LOG
    try:
        with log.open("rb") as file:
            if file.seekable():
                file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
            text = file.read(_TAIL_BYTES).decode(errors="replace")
    except OSError as error:
        raise RequestError(Problem(str(log), f"It cannot be read: {first_line(error)}.", "Check the path.")) from error
    if "\0" in text[:10]:
        raise RequestError(Problem(str(log), "It is not UTF-8 text.", "Save it as UTF-8."))
    return text
