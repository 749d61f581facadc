"""Says why a request to the hub failed, and what to do about it, for models and data sets alike."""

from dataclasses import dataclass
from http import HTTPStatus

from huggingface_hub import errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # It is httpx2 from version 2 on.

from hyperquant.core.errors import first_line

TIMEOUT_SECONDS = 20
"""How long to wait for an answer that carries no file."""

_CHECK_THE_NETWORK = "Check the network, and HF_ENDPOINT or HTTPS_PROXY if they are set."
_CHECK_THE_NAME = "Check the name. For a private repository, run `hf auth login`."
_TRY_AGAIN = "Check the network, and run the command again."


@dataclass(frozen=True)
class HubFault:
    """What went wrong, as a clause, and the next step, as a sentence."""

    cause: str
    fix: str
    is_refusal: bool = False
    """The hub said no, so asking again will not help."""


OFFLINE = HubFault("offline mode is on", "Unset HF_HUB_OFFLINE, and run the command again with a network.")
NOT_THE_HUB = HubFault("the answer did not come from the hub", _CHECK_THE_NETWORK)


def hub_fault(error: BaseException) -> HubFault | None:
    """Return the fault of the hub or the network that lies behind `error`, or None if it has another cause."""
    if isinstance(error, errors.OfflineModeIsEnabled):
        return OFFLINE
    if isinstance(error, errors.HfHubHTTPError | httpx.HTTPStatusError):
        return _fault_in_answer(error)
    if isinstance(error, errors.FileMetadataError):
        return NOT_THE_HUB
    if isinstance(error, httpx.TimeoutException):
        return HubFault("the hub did not answer in time", _TRY_AGAIN)
    if isinstance(error, httpx.RemoteProtocolError | httpx.ReadError | httpx.WriteError):
        return HubFault("the connection to the hub was cut", _TRY_AGAIN)
    if isinstance(error, httpx.TransportError):
        return HubFault(f"the hub is out of reach ({first_line(error)})", _CHECK_THE_NETWORK)
    # The libraries wrap most faults in an error that only says that a file was not found.
    if error.__cause__:
        return hub_fault(error.__cause__)
    return None


def _fault_in_answer(error: errors.HfHubHTTPError | httpx.HTTPStatusError) -> HubFault:
    status = error.response.status_code
    if status == HTTPStatus.TOO_MANY_REQUESTS:
        fix = "Wait a few minutes, and run the command again. The limit is higher after `hf auth login`."
        return HubFault("the hub has had too many requests from here (HTTP 429)", fix)
    if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        return HubFault(f"the hub has a fault of its own (HTTP {status})", "Run the command again later.")
    if status == HTTPStatus.REQUEST_TIMEOUT:
        return HubFault("the hub did not answer in time (HTTP 408)", _TRY_AGAIN)

    if isinstance(error, errors.GatedRepoError):
        cause = "it is gated"
        fix = "Accept its terms on its page on the hub, and run `hf auth login` with that account."
    elif isinstance(error, errors.RemoteEntryNotFoundError):
        cause = f"the hub lacks its file {error.response.url.path.rpartition('/')[2]}"
        fix = "Look at its files on the hub, and name another revision or repository."
    elif isinstance(error, errors.RepositoryNotFoundError) or status == HTTPStatus.NOT_FOUND:
        # To someone who is not logged in, the hub answers 401 for a missing repository and a private one alike.
        cause = "the hub has no such repository, or it is private"
        fix = _CHECK_THE_NAME
    elif status == HTTPStatus.UNAUTHORIZED:
        cause = "the hub does not accept your token"
        fix = "Run `hf auth login`, or set HF_TOKEN to a valid token."
    elif status == HTTPStatus.FORBIDDEN:
        cause = "access to it is forbidden"
        fix = "Check that your token may read it (`hf auth whoami`), and that no proxy blocks the hub."
    else:
        cause = "the hub refused the request"
        fix = _CHECK_THE_NAME
    return HubFault(f"{cause} (HTTP {status})", fix, is_refusal=True)
