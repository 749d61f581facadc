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

from hyperquant.config import overrides, recipes
from hyperquant.config.schema import Recipe, Request, Settings
from hyperquant.config.sentence import default_texts, read_sentence
from hyperquant.config.validation import without_mistakes
from hyperquant.core.conf import names_in
from hyperquant.core.errors import Problem, RequestError, first_line, suggest
from hyperquant.core.locations import CONF


def request_from(arguments: Sequence[str], needs_recipe: bool = True) -> Request:
    """Return the request that KEY=VALUE words describe. With `needs_recipe` they must say how to quantize.

    This raises one RequestError with all mistakes in the words and in the recipe's files.
    """
    values, problems = overrides.split(arguments)
    _refuse_sweep_words(values)
    recipe_name = overrides.unquote(values.pop("recipe", ""))
    gpu_name = overrides.unquote(values.pop("gpu", "")).lower()
    sentence = overrides.unquote(values.get("quantize", "")).strip()

    recipe_data, mistakes = _recipe_data(recipe_name, sentence)
    problems += mistakes
    overrides_scheme = any(key.startswith(("recipe.scheme", "recipe.goal")) for key in values)
    has_recipe = bool(recipe_name or sentence or overrides_scheme)
    if needs_recipe and not has_recipe:
        problems.append(_missing("recipe", "fp8"))
    if gpu_name not in names_in("gpu"):
        problems.append(_wrong_gpu(gpu_name))
        # Any profile will do for finding the other mistakes.
        gpu_name = "cpu"

    written = Recipe(**recipe_data)
    hydra_overrides, mistakes = overrides.for_hydra(values)
    problems += mistakes
    try:
        data = _compose(written, gpu_name, hydra_overrides)
    except (HydraException, OmegaConfBaseException) as error:
        problem = Problem("command line", f"{first_line(error)}.", "Give the whole list or mapping instead.")
        raise RequestError(*problems, problem) from error
    _, mistakes = without_mistakes(Settings, data, "command line")
    problems += mistakes
    if problems:
        raise RequestError(*problems)

    settings = Settings(**data)
    recipe = settings.recipe or written
    if has_recipe and recipe.scheme is None and recipe.goal is None:
        raise RequestError(_no_scheme(recipe_name))

    model = settings.model or recipe.model
    model_replaced = written.model is not None and written.model != model
    revision = recipe.revision
    if model_replaced and "recipe.revision" not in values:
        # The recipe's revision is one of the model that was replaced.
        revision = None

    fields: dict[str, Any] = dict(settings)
    fields["recipe"] = recipe.model_copy(update={"model": model, "revision": revision})
    fields["recipe_name"] = _short_name(recipe_name, recipe)
    fields["model_replaced"] = model_replaced
    fields["overridden"] = tuple(values)
    fields["engine"] = settings.engine or recipe.format.engines[0]
    return Request.model_construct(**fields)


def _refuse_sweep_words(values: dict[str, str]) -> None:
    for key in ("recipe", "gpu"):
        value = values.get(key, "")
        # With a dot, it may be a file that has a comma in its name.
        if "," in value and "." not in value:
            raise RequestError(Problem(key, f"{value} is several values.", "For a sweep, add -m."))
    for key in values:
        if key.startswith("hydra"):
            raise RequestError(Problem(key, "Hydra's own keys are for sweeps.", "Add -m, or use output_dir=."))


def _recipe_data(name: str, sentence: str) -> tuple[dict[str, Any], list[Problem]]:
    """Return the keys of the named recipe, if any, extended by the request in words, and the mistakes in both."""
    from_file: dict[str, Any] = {}
    file_mistakes: list[Problem] = []
    if name:
        from_file, file_mistakes = recipes.load(name)
    elif sentence:
        from_file = default_texts()
    from_sentence, not_understood = read_sentence(sentence)
    from_sentence, wrong_values = without_mistakes(Recipe, from_sentence, "quantize")
    if "exclude_layers" in from_sentence:
        # "exclude X" adds to what the recipe excludes, where any other list would replace it.
        already_excluded = Recipe(**from_file).exclude_layers
        from_sentence["exclude_layers"] = [*already_excluded, *from_sentence["exclude_layers"]]
    return recipes.extend(from_file, from_sentence), file_mistakes + not_understood + wrong_values


def _short_name(recipe_name: str, recipe: Recipe) -> str:
    if recipe_name:
        return recipes.short_name(recipe_name)
    if recipe.scheme:
        return recipe.scheme
    if recipe.goal:
        return "auto"
    return ""


def _wrong_gpu(name: str) -> Problem:
    if not name:
        return _missing("gpu", "mi300x")
    return Problem("gpu", f"There is no GPU '{name}'.", suggest(name, names_in("gpu")))


def _no_scheme(recipe_name: str) -> Problem:
    if recipe_name:
        return Problem(recipe_name, "It names no scheme.", "Add `scheme: fp8` or `extends: fp8` to it.")
    return Problem("quantize", "It names no scheme.", "Name one, such as fp8.")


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
    """Point Hydra at conf/ inside the block.

    The caller may be a Hydra program too, so its Hydra is set aside for the while.
    """
    callers_hydra = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_dir(str(CONF), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers_hydra
