"""hyperquant doctor [LOG]"""

from dataclasses import asdict
from pathlib import Path

from rich.text import Text

from hyperquant.cli.arguments import parser_for, print_json
from hyperquant.core.console import console, inert
from hyperquant.core.diagnosis import diagnose
from hyperquant.core.errors import Problem, RequestError, RunError, first_line
from hyperquant.core.locations import absolute
from hyperquant.core.run_files import LOG
from hyperquant.jobs.doctor import check_machine

_COLOURS = {"ok": "green", "note": "yellow", "problem": "bold red"}
_TAIL_BYTES = 200_000


def main(words: list[str]) -> int:
    parser = parser_for(
        "doctor", "Check this machine, or explain a saved error. Exits with 3 if it finds a problem here."
    )
    parser.add_argument("log", nargs="?", type=absolute, metavar="LOG", help="a log, or a run's folder")
    arguments = parser.parse_args(words)
    if arguments.log:
        return _explain(arguments.log / LOG if arguments.log.is_dir() else arguments.log, arguments.json)
    findings = []
    for finding in check_machine():
        findings.append(finding)
        if not arguments.json:
            status = (f"{finding.status:8}", _COLOURS[finding.status])
            console().print(Text.assemble(status, (f"{finding.subject:14}", "bold"), inert(finding.detail)))
            if finding.fix:
                console().print(f"{'':22}{finding.fix}", style="cyan")
    if arguments.json:
        print_json([asdict(finding) for finding in findings])
    return RunError.exit_code if any(finding.status == "problem" for finding in findings) else 0


def _explain(log: Path, as_json: bool) -> int:
    try:
        with log.open("rb") as file:
            if file.seekable():
                file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
            text = file.read(_TAIL_BYTES).decode(errors="replace")
    except OSError as error:
        raise RequestError(Problem(str(log), f"It cannot be read: {first_line(error)}.", "Check the path.")) from error
    if "\0" in text[:10]:
        raise RequestError(Problem(str(log), "It is not UTF-8 text.", "Save it as UTF-8."))
    known = diagnose(text)
    if as_json:
        print_json(known and {"stage": known.where, "cause": known.message, "fix": known.fix})
    elif known:
        console().print(f"Stage: {known.where}\nCause: {known.message}\nFix:   {known.fix}")
    else:
        last_line = next(reversed(text.strip().splitlines()), "")
        console().print(f"No known error is in this log. It ends with: {inert(last_line[:300])}")
    return 0
