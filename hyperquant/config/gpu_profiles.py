"""Finds a GPU's profile by name: among a team's own, in the `gpu` folder of --config-dir, and then the shipped ones."""

import os
import re
from pathlib import Path
from typing import Any

from hyperquant.config import catalog
from hyperquant.config.catalog import ANY_GPU, Gpu
from hyperquant.config.plain_yaml import files_in, read_mapping
from hyperquant.config.validation import without_mistakes
from hyperquant.core.conf import names_in, read_conf
from hyperquant.core.errors import Problem, RequestError, shorten, suggest
from hyperquant.core.locations import absolute

_SELF = "_self_"
_DEVICE = re.compile(r"(?:cuda|rocm|gpu):?\d*|\d{1,2}|auto|all")
_NEEDED_KEYS = ("platform", "arch", "features", "memory_gb")
_PLATFORM_OF_ARCH = {"gfx": "rocm", "sm": "cuda", "x86": "cpu"}
# As in sm_100, sm_90a, compute_90 and 9.0.
_CUDA_ARCH = re.compile(r"(?:(?:sm|compute)[ _-]?|(?=\d+\.))(\d+)\.?(\d)[af]?")


def config_folder(typed: str | os.PathLike[str] | None) -> Path | None:
    """Return the folder that --config-dir names, if it is given. Raises RequestError if there is no such folder."""
    if typed is None:
        return None
    folder = absolute(os.fspath(typed))
    if not typed or not folder.is_dir():
        fix = "Name the folder that holds gpu/NAME.yaml or recipe/NAME.yaml."
        raise RequestError(Problem("--config-dir", f"There is no folder '{typed}'.", fix))
    return folder


def own_files(config_dir: Path | None) -> dict[str, Path]:
    """Return the file of each of the team's own profiles, by name."""
    if config_dir is None:
        return {}
    return files_in(config_dir / "gpu")


def names(config_dir: Path | None) -> list[str]:
    """Return every name that `gpu=` takes."""
    return sorted({*names_in("gpu"), *own_files(config_dir)})


def load(name: str, config_dir: Path | None) -> Gpu:
    """Return the profile of this name, or raise RequestError with all that is wrong with the name or its file."""
    name = name.lower()
    files = own_files(config_dir)
    if name in files:
        return _checked(name, _keys_of(name, files), str(files[name]))
    if name in names_in("gpu"):
        return Gpu(**read_conf(f"gpu/{name}"))
    fix = suggest(name, names(config_dir))
    if _DEVICE.fullmatch(name):
        fix = "gpu= names the kind of GPU that will serve the model. Where the work is done now is recipe.device=."
    elif config_dir is None:
        fix += " For a profile of your own, DIR/gpu/NAME.yaml, add --config-dir DIR."
    elif name in files_in(config_dir) and config_dir.name == "gpu":
        fix = f"Name the folder above its own, with --config-dir {config_dir.parent}."
    elif name in files_in(config_dir):
        fix = f"Move its file into {config_dir / 'gpu'}."
    raise RequestError(Problem("gpu", f"There is no GPU '{shorten(name)}'.", fix))


def unless_shipped(gpu: Gpu) -> dict[str, Any] | None:
    """Return the profile's keys, for a run to keep, or None if its name alone leads to the same profile."""
    if gpu == ANY_GPU or (gpu.name in names_in("gpu") and gpu == load(gpu.name, None)):
        return None
    return gpu.model_dump(mode="json")


def normalized(keys: dict[str, Any]) -> dict[str, Any]:
    """Return a profile's keys spelled as the engines' rules spell them. Values of a wrong type stay as they are."""
    keys = dict(keys)
    if isinstance(keys.get("platform"), str):
        keys["platform"] = keys["platform"].strip().lower()
    if isinstance(keys.get("arch"), str):
        # torch prints an AMD architecture with its options, as in gfx950:sramecc+:xnack-.
        arch = keys["arch"].partition(":")[0].strip().lower()
        of_cuda = _CUDA_ARCH.fullmatch(arch)
        if of_cuda:
            arch = f"sm{of_cuda[1]}{of_cuda[2]}"
        keys["arch"] = arch
    if isinstance(keys.get("features"), list | tuple):
        keys["features"] = [str(feature).lower() for feature in keys["features"]]
    return keys


def impossible_values(gpu: Gpu, prefix: str) -> list[Problem]:
    """Return what no GPU's profile can say. Each problem's place is `prefix` and the key."""
    if unless_shipped(gpu) is None:
        return []
    problems = []
    for start, platform in _PLATFORM_OF_ARCH.items():
        if gpu.arch.startswith(start) and gpu.platform != platform:
            message = f"{shorten(gpu.arch)} is an architecture of the platform {platform}, and not of {gpu.platform}."
            problems.append(Problem(f"{prefix}arch", message, "Correct the platform or the architecture."))
    known_features = set().union(*(shipped.features for shipped in catalog.gpus()))
    for feature in gpu.features:
        if feature not in known_features:
            message = f"'{shorten(feature)}' is not a known feature."
            problems.append(Problem(f"{prefix}features", message, suggest(feature, sorted(known_features))))
    for key, figure in (("memory_gb", gpu.memory_gb), ("bandwidth_gb_s", gpu.bandwidth_gb_s)):
        if figure is not None and not 0 < figure < 1e6:
            fix = "Give one GPU's figure, or null if it is unknown."
            problems.append(Problem(f"{prefix}{key}", f"It cannot be {figure:g}.", fix))
    if not 0 <= gpu.reserved_share < 1:
        problems.append(Problem(f"{prefix}reserved_share", "It is not a share.", "Use a number from 0 to below 1."))
    return problems


def warnings_about(gpu: Gpu) -> list[str]:
    """Return a warning if the engines' rules were never written for the GPU's architecture."""
    if unless_shipped(gpu) is None:
        return []
    known = sorted({shipped.arch for shipped in catalog.gpus() if shipped.platform == gpu.platform})
    if gpu.arch in known:
        return []
    return [
        f"No shipped profile has the architecture '{shorten(gpu.arch)}', so the plan goes by the GPU's platform and "
        f"features alone. Try the model in the engine before you rely on it. Known are {', '.join(known)}."
    ]


def _keys_of(name: str, files: dict[str, Path]) -> dict[str, Any]:
    """Return the keys in a team's file, merged with the profiles in its `defaults` list as Hydra would merge them."""
    label = str(files[name])
    own = {str(key).lower(): value for key, value in read_mapping(files[name], label, "GPU profile").items()}
    defaults = own.pop("defaults", None) or []
    if not isinstance(defaults, list):
        raise RequestError(Problem(f"{label}: defaults", "It should be a list.", "Write it as in defaults: [mi300x]."))
    if _SELF not in defaults:
        defaults.append(_SELF)

    # Leaving this file out ends any circle, and lets a team's own mi300x start from the shipped one.
    others = {other: path for other, path in files.items() if other != name}
    merged: dict[str, Any] = {}
    for entry in defaults:
        base = str(entry).lower()
        if base == _SELF:
            merged |= own
        elif base in others:
            merged |= _keys_of(base, others)
        elif base in names_in("gpu"):
            merged |= read_conf(f"gpu/{base}")
        else:
            message = f"'{shorten(str(entry))}' is not another GPU profile, and nothing else may stand here."
            raise RequestError(Problem(f"{label}: defaults", message, suggest(base, [*others, *names_in("gpu")])))
    # Another GPU's title would mislead.
    return merged | {"title": own.get("title") or name}


def _checked(name: str, keys: dict[str, Any], label: str) -> Gpu:
    missing = [key for key in _NEEDED_KEYS if key not in keys]
    if missing:
        fix = "Add that, or start from a shipped profile with a line such as defaults: [mi300x]."
        raise RequestError(Problem(label, f"It lacks {', '.join(missing)}.", fix))

    # The file's name is the one that `gpu=` takes, whatever a copied file still says.
    keys = normalized({"bandwidth_gb_s": None} | keys | {"name": name})
    _, problems = without_mistakes(Gpu, keys, label)
    problems = problems or impossible_values(Gpu(**keys), f"{label}: ")
    if problems:
        raise RequestError(*problems)
    return Gpu(**keys)
