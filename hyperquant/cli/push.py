"""hyperquant push RUN OWNER/REPO [--public] [--overwrite] [--allow-missed-gate]"""

import re

from hyperquant.cli.arguments import parser_for
from hyperquant.config.hub_recipe import PREFIX, REPOSITORY
from hyperquant.core.console import console, inert
from hyperquant.core.errors import Problem, RequestError, shorten
from hyperquant.core.locations import absolute
from hyperquant.core.progress import Progress
from hyperquant.core.run_files import read_result
from hyperquant.jobs.folder import RunFolder
from hyperquant.jobs.push import files_to_push, push


def main(words: list[str]) -> int:
    """Uploads the run that `words` name, prints where it is, and returns the exit code."""
    parser = parser_for("push", "Upload a run's verified model, its card and its recipe to the hub.", with_json=False)
    parser.add_argument("run", type=absolute, metavar="RUN", help="the run's folder")
    parser.add_argument("repository", metavar="OWNER/REPO", help="it is made if it does not exist")
    parser.add_argument("--public", action="store_true", help="let anyone see it; without this it must be private")
    parser.add_argument("--overwrite", action="store_true", help="replace all files that the repository holds")
    parser.add_argument("--allow-missed-gate", action="store_true", help="upload a model that missed its accuracy gate")
    arguments = parser.parse_args(words)
    repository = arguments.repository.removeprefix(PREFIX)
    if not re.fullmatch(REPOSITORY, repository, re.ASCII):
        fix = "Write it as OWNER/REPO, where OWNER is your account or your organization."
        raise RequestError(Problem(shorten(repository), "It is not the name of a repository.", fix))

    folder = RunFolder(arguments.run)
    folder.finish_publishing()
    read_result(folder.path)  # A folder that is no run gets no lock file.
    progress = Progress()
    with folder.locked():
        result = read_result(folder.path)
        files = files_to_push(folder, result, repository, progress, arguments.allow_missed_gate)
        commit = push(files, result, repository, progress, arguments.public, arguments.overwrite)

    out = console()
    visibility = "public" if arguments.public else "private"
    out.print(f"Pushed {len(files)} files to {inert(repository)}, which is {visibility}.", style="bold")
    out.print(f"Its recipe: recipe={PREFIX}{inert(repository)}@{inert(commit)}")
    return 0
