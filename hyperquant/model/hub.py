"""Reads a hub model's facts without its weights, and downloads them when they are needed."""

from dataclasses import replace
from pathlib import Path

import httpx
import huggingface_hub as hub
from huggingface_hub import errors

from hyperquant.core.errors import Problem, RequestError, first_line
from hyperquant.model.checkpoint import Checkpoint, Tensor
from hyperquant.model.files import CONFIG, INDEX, SINGLE_FILE
from hyperquant.model.folder import no_weights, read_folder, read_json

_TIMEOUT_SECONDS = 20


def read_hub(model: str, revision: str | None) -> Checkpoint:
    """Return the facts of the hub model `model` at `revision`, from the cache if the hub is out of reach."""
    try:
        return _read_online(model, revision)
    except (errors.OfflineModeIsEnabled, httpx.TransportError) as error:
        return _read_cached(model, revision, error)
    except errors.RevisionNotFoundError as error:
        problem = Problem("recipe.revision", f"{model} has no revision {revision}.", "Use recipe.revision=null.")
        raise RequestError(problem) from error
    except (errors.HfHubHTTPError, errors.HFValidationError, errors.SafetensorsParsingError) as error:
        message = f"{model} is not a folder here, and the hub does not give it ({first_line(error)})."
        fix = "Check the name. For a gated or private model, accept its terms and run `hf auth login`."
        raise RequestError(Problem("model", message, fix)) from error


def download(checkpoint: Checkpoint) -> Checkpoint:
    """Download a hub checkpoint's weights, and return the checkpoint with its local folder.

    Only the safetensors files are fetched: many repositories also hold the weights in other formats.
    """
    folder = fetch(checkpoint, INDEX, *checkpoint.weight_files)
    return replace(read_folder(folder), name=checkpoint.name, revision=checkpoint.revision)


def fetch(checkpoint: Checkpoint, *more_files: str) -> Path:
    """Download a hub checkpoint's config, tokenizer and the like, and `more_files`; return their folder."""
    wanted = [CONFIG, *checkpoint.auxiliary_files, *more_files]
    return Path(hub.snapshot_download(checkpoint.name, revision=checkpoint.revision, allow_patterns=wanted))


def _read_online(model: str, revision: str | None) -> Checkpoint:
    info = hub.model_info(model, revision=revision, timeout=_TIMEOUT_SECONDS)
    files = tuple(sibling.rfilename for sibling in info.siblings or ())
    if INDEX not in files and SINGLE_FILE not in files:
        raise RequestError(no_weights(model))
    if CONFIG not in files:
        raise RequestError(Problem(model, "It has no config.json.", "Name a model in transformers' format."))
    config = read_json(Path(hub.hf_hub_download(model, CONFIG, revision=info.sha)))
    metadata = hub.get_safetensors_metadata(model, revision=info.sha)
    tensors = {}
    for file, header in metadata.files_metadata.items():
        for name, tensor in header.tensors.items():
            tensors[name] = Tensor(tensor.dtype, tuple(tensor.shape), file)
    return Checkpoint(model, config, tensors, files, info.sha)


def _read_cached(model: str, revision: str | None, cause: Exception) -> Checkpoint:
    config = hub.try_to_load_from_cache(model, CONFIG, revision=revision)
    if not isinstance(config, str):
        message = f"{model} is not a folder here or in the cache, and the hub is out of reach ({first_line(cause)})."
        raise RequestError(Problem("model", message, "Connect, or name a local folder.")) from cause
    snapshot = Path(config).parent
    return replace(read_folder(snapshot), name=model, revision=snapshot.name)
