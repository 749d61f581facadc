"""Opens the model that an adapter was trained on."""

import re
from collections.abc import Callable

from hyperquant.core.errors import Problem, RequestError
from hyperquant.model.adapter.options import LoraOptions
from hyperquant.model.checkpoint import Checkpoint
from hyperquant.model.expansion import declaration, expanded

_KEY = "recipe.base_model"
_NAME_IT = f"Name the base with {_KEY}=ID or {_KEY}=FOLDER."
_IN_A_HUB_CACHE = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})")
_BITSANDBYTES_SUFFIX = re.compile(r"(-unsloth)?-bnb-[48]bit$", re.IGNORECASE)


def open_base(
    options: LoraOptions, name: str | None, revision: str | None, open_stored: Callable[[str, str | None], Checkpoint]
) -> Checkpoint:
    """The base that the user names, or else the one in the adapter's options. A quantized one is expanded."""
    is_named_by_user = name is not None
    if name in (None, options.base_model_name_or_path):
        name = options.base_model_name_or_path
        revision = revision or options.revision
    if not name:
        raise RequestError(Problem(_KEY, "The adapter does not say which model it was trained on.", _NAME_IT))
    try:
        base = open_stored(name, revision)
    except RequestError as error:
        raise _about_the_base(error, name, is_named_by_user) from error

    if base.is_adapter:
        fix = "Merge that one into its own base with peft, and name the saved folder here."
        raise RequestError(Problem(_KEY, f"The adapter's base, {base.name}, is an adapter too.", fix))
    declared = declaration(base)
    if isinstance(declared, dict) and (declared.get("quant_method") == "bitsandbytes" or "load_in_4bit" in declared):
        fix = f"Name the 16-bit model that it was made from, with {_KEY}=ID or {_KEY}=FOLDER."
        if base.revision and _BITSANDBYTES_SUFFIX.search(name):
            fix += f" By its name, that is {_BITSANDBYTES_SUFFIX.sub('', name)}."
        raise RequestError(Problem(_KEY, f"The adapter's base, {base.name}, is quantized with bitsandbytes.", fix))
    try:
        return expanded(base)
    except RequestError as error:
        raise _about_the_base(error, name, is_named_by_user) from error


def _about_the_base(error: RequestError, name: str, is_named_by_user: bool) -> RequestError:
    """The same problems, under the keys that name a base."""
    keys = {"model": _KEY, "recipe.revision": "recipe.base_revision"}
    problems = []
    for problem in error.problems:
        fix = problem.fix.replace("recipe.revision", "recipe.base_revision")
        problems.append(Problem(keys.get(problem.where, problem.where), problem.message, fix))
    if is_named_by_user:
        return RequestError(*problems)
    fix = _NAME_IT
    cached = _IN_A_HUB_CACHE.search(name)
    if cached:
        fix = f"That was a copy of a hub model, so add {_KEY}={cached[1]}/{cached[2]} recipe.base_revision={cached[3]}."
    return RequestError(Problem("model", f"It is an adapter, and its base, {name}, cannot be read.", fix), *problems)
