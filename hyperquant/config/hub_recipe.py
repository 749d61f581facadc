"""Fetches the recipe of a model on the hub, and keeps it from the user's files."""

import os
import re
from pathlib import Path
from typing import Any

from hyperquant.config import catalog
from hyperquant.config.digests import PATH_KEYS, UNKNOWN, PathKey
from hyperquant.config.portable import first_match, places_under
from hyperquant.config.schema import Recipe
from hyperquant.core.errors import Problem, RequestError, first_line, shorten
from hyperquant.core.locations import absolute

PREFIX = "hf://"
REPOSITORY = r"\w[\w.-]{0,95}/\w[\w.-]{0,95}"
_ADDRESS = re.compile(rf"(?P<repository>{REPOSITORY})(@(?P<revision>\w[\w./-]{{0,200}}?))?/?", re.ASCII)
_LIKE_A_FILE = re.compile(r".*\.(txt|md|jsonl|json|csv|tsv|parquet|gguf)", re.IGNORECASE)


def is_on_the_hub(name: str) -> bool:
    """Whether a recipe's name is the address of a model on the hub."""
    return name.lower().startswith(PREFIX)


def fetch(name: str, where: str) -> Path:
    """Returns the file, in the hub's cache, of the recipe at hf://OWNER/REPO[@REVISION]. Raises RequestError."""
    address = _ADDRESS.fullmatch(name[len(PREFIX) :])
    if not address or ".." in name:
        fix = f"Write {PREFIX}OWNER/REPO, or {PREFIX}OWNER/REPO@REVISION."
        raise RequestError(Problem(where, f"{shorten(name)} is not the address of a model.", fix))
    # No other recipe should wait for these imports.
    from huggingface_hub import errors, hf_hub_download

    from hyperquant.core.hub_faults import OFFLINE, HubFault, hub_fault
    from hyperquant.core.run_files import RECIPE

    repository = address["repository"]
    try:
        return Path(hf_hub_download(repository, RECIPE, revision=address["revision"]))
    except errors.RevisionNotFoundError as error:
        message = f"{repository} has no revision {address['revision'] or 'main'}."
        raise RequestError(Problem(where, message, "Name one of its branches, tags or commits after the @.")) from error
    except errors.RemoteEntryNotFoundError as error:
        fix = "Name a model that `hyperquant push` uploaded. To quantize this one, use model= and another recipe."
        raise RequestError(Problem(where, f"{repository} has no {RECIPE}.", fix)) from error
    except Exception as error:  # The client has no common base for its errors.
        fault = hub_fault(error) or HubFault(first_line(error), "Check the name and the network.")
        if fault == OFFLINE:
            fault = HubFault(f"it is not in the cache, and {fault.cause}", fault.fix)
        raise RequestError(
            Problem(where, f"The recipe of {repository} cannot be had: {fault.cause}.", fault.fix)
        ) from error


def confined(data: dict[str, Any]) -> dict[str, Any]:
    """Returns a stranger's keys, with each local file reduced to a name in the working folder and a digest.

    The plan uses such a file only if it has that digest, and so only if the stranger had it too.
    """
    # As the schema reads them, a number is a name too, and "off" is none.
    as_read = Recipe(**data).model_dump()
    digests = as_read.get("digests", {})
    for key in PATH_KEYS:
        value = key.value(as_read)
        if value is None or not _may_be_local(key, value):
            continue
        name = Path(value).name.strip(".") or key.name
        digests[key.name] = digests.get(key.name) or UNKNOWN
        path = None
        if digests[key.name] != UNKNOWN:
            path = first_match(key, digests[key.name], places_under(Path.cwd(), name))
        key.holder(data)[key.key] = str(path or Path.cwd() / name)
    if as_read["model"] and "base_model" not in as_read:
        # An adapter may name a folder on this machine as its base.
        digests.setdefault("base_model", UNKNOWN)
    if digests:
        data["digests"] = digests
    return data


def _may_be_local(key: PathKey, name: str) -> bool:
    if key.name == "perplexity":
        return name.lower() != "wikitext"
    if not key.is_model and name.lower() in ("general", "self", *catalog.datasets()):
        return False
    # An id must have an owner: to the datasets library, a bare word such as json means the working folder's files.
    is_hub_id = re.fullmatch(REPOSITORY, name, re.ASCII) and not _LIKE_A_FILE.fullmatch(name)
    return not is_hub_id or os.path.lexists(absolute(name))
