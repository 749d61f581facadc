"""Composes a recipe, a GPU profile and overrides into one typed request. DictConfig ends here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from hyperquant.config import catalog, overrides, recipes
from hyperquant.config.schema import Recipe, Request, Settings
from hyperquant.config.sentence import read_sentence
from hyperquant.config.validation import without_mistakes
from hyperquant.core.conf import names_in
from hyperquant.core.errors import Problem, RequestError, first_line, suggest
from hyperquant.core.locations import CONF, absolute


def request_from(arguments: Sequence[str], needs_recipe: bool = True) -> Request:
    """Raises RequestError with all mistakes in the words and in the recipe's files."""
    values, problems = overrides.split(arguments)
    if several := [key for key in ("recipe", "gpu") if "," in values.get(key, "") and "." not in values[key]]:
        raise RequestError(Problem(several[0], f"{values[several[0]]} is several values.", "For a sweep, add -m."))
    if hydras := [key for key in values if key.startswith("hydra")]:
        raise RequestError(Problem(hydras[0], "Hydra's own keys are for sweeps.", "Add -m, or use output_dir=."))
    recipe_name = overrides.unquote(values.pop("recipe", ""))
    gpu_name = overrides.unquote(values.pop("gpu", "")).lower()

    sentence = overrides.unquote(values.get("quantize", "")).strip()
    recipe_data, mistakes = _recipe_data(recipe_name, sentence)
    problems += mistakes
    is_given = bool(recipe_name or sentence or any(key.startswith(("recipe.scheme", "recipe.goal")) for key in values))
    if needs_recipe and not is_given:
        problems.append(_missing("recipe", "fp8"))
    if gpu_name not in names_in("gpu"):
        unknown = Problem("gpu", f"There is no GPU '{gpu_name}'.", suggest(gpu_name, names_in("gpu")))
        problems.append(unknown if gpu_name else _missing("gpu", "mi300x"))
        gpu_name = "cpu"

    written = Recipe(**recipe_data)
    hydra_overrides, mistakes = overrides.for_hydra(values)
    problems += mistakes
    try:
        data = _compose(written, gpu_name, hydra_overrides)
    except (HydraException, OmegaConfBaseException) as error:
        problem = Problem("command line", f"{first_line(error)}.", "Give the whole list or mapping instead.")
        raise RequestError(*problems, problem) from error
    problems += without_mistakes(Settings, data, "command line")[1]
    if problems:
        raise RequestError(*problems)

    settings = Settings(**data)
    recipe = settings.recipe or written
    if recipe.scheme is None and recipe.goal is None and is_given:
        fix = "Add `scheme: fp8` or `extends: fp8` to it." if recipe_name else "Name one, such as fp8."
        raise RequestError(Problem(recipe_name or "quantize", "It names no scheme.", fix))
    model = settings.model or recipe.model
    replaced = written.model not in (None, model)
    revision = None if replaced and "recipe.revision" not in values else recipe.revision
    recipe = recipe.model_copy(update={"model": model, "revision": revision})
    name = absolute(recipe_name).stem if recipe_name else recipe.scheme or "auto" * bool(recipe.goal)
    fields: dict[str, Any] = dict(settings) | {"recipe": recipe, "recipe_name": name, "model_replaced": replaced}
    fields["engine"] = settings.engine or catalog.formats()[recipe.format].engine
    return Request.model_construct(**fields)


def _recipe_data(name: str, sentence: str) -> tuple[dict[str, Any], list[Problem]]:
    """A request in words extends the named recipe, if there is one."""
    data, problems = recipes.load(name) if name else ({}, [])
    said, not_understood = read_sentence(sentence)
    said, wrong = without_mistakes(Recipe, said, "quantize")
    if "exclude_layers" in said:
        said["exclude_layers"] = [*Recipe(**data).exclude_layers, *said["exclude_layers"]]
    return recipes.extend(data, said), problems + not_understood + wrong


def _missing(key: str, example: str) -> Problem:
    return Problem(key, "None is given.", f"Add one such as {key}={example}; `hyperquant list` shows them all.")


def _compose(recipe: Recipe, gpu_name: str, hydra_overrides: list[str]) -> dict[str, Any]:
    # Hydra gets checked data, never the recipe's file: its own loader would read the environment,
    # follow `defaults` lists and let the file write outside `recipe`.
    ConfigStore.instance().store(group="recipe", name="checked", node=recipe.model_dump(mode="json"))
    with our_hydra():
        config = compose("config", ["recipe=checked", f"gpu={gpu_name}", *hydra_overrides])
    return cast(dict[str, Any], OmegaConf.to_container(config, resolve=False))


@contextmanager
def our_hydra() -> Iterator[None]:
    """The caller may be a Hydra program too, so its Hydra is set aside for the while."""
    callers_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers_hydra
