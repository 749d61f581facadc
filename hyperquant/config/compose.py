"""Composes a recipe, a GPU profile and overrides into one typed request. DictConfig ends here.

Hydra's ~KEY deletes a key so that it has its default again, and ~KEY=VALUE does so only for VALUE.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from hydra import compose
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel

from hyperquant.config import gpu_profiles, overrides, recipes
from hyperquant.config.bases import Base, held_and_dropped
from hyperquant.config.catalog import ANY_GPU
from hyperquant.config.digests import BASE_KEY, MODEL_KEY, Digests
from hyperquant.config.first_line import left_out_warnings
from hyperquant.config.hydra_setup import our_hydra
from hyperquant.config.schema import Recipe, Request, Settings
from hyperquant.config.sentence import Reading
from hyperquant.config.validation import section, without_mistakes
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import Problem, RequestError, first_line, shorten, suggest

_IN_LAYERS = "~recipe.layers."


@dataclass
class _Parts:
    """What the words name, read and checked, and the mistakes so far. Hydra has yet to merge it."""

    values: dict[str, str]
    config_dir: Path | None
    recipe_name: str
    written: Recipe
    """The recipe before any override."""
    chain: list[recipes.Link]
    """The recipes that it is made of."""
    reading: Reading
    """The request in words."""
    has_recipe: bool
    gpu_name: str
    hydra_overrides: list[str]
    problems: list[Problem]


def request_from(
    arguments: Sequence[str],
    needs_recipe: bool = True,
    recipe_keys: Mapping[str, Any] | None = None,
    checkpoint: str | None = None,
) -> Request:
    """Return the request that KEY=VALUE words describe. With `needs_recipe` they must say how to quantize.

    `recipe_keys` is the recipe if the words name none. To measure a `checkpoint` that was quantized elsewhere, they
    need no scheme and no GPU. This raises one RequestError with all mistakes in the words and in the files that
    they name.
    """
    values, problems = overrides.split(arguments)
    for key in values:
        if key.removeprefix("~").startswith("hydra"):
            raise RequestError(Problem(key, "Hydra's own keys are for sweeps.", "Add -m, or use output_dir=."))
    parts = _read_parts(values, problems, recipe_keys)
    if needs_recipe and not parts.has_recipe:
        parts.problems.append(_missing("recipe", "fp8"))
    if not parts.gpu_name and not checkpoint:
        parts.problems.append(_missing("gpu", "mi300x"))
    with _given_to_hydra(parts) as (_, words):
        settings = _settings(words, parts.problems)

    written = parts.written
    recipe = settings.recipe or written
    if parts.has_recipe and recipe.scheme is None and recipe.goal is None and not checkpoint:
        raise RequestError(_no_scheme(parts))

    model = settings.model or recipe.model
    model_replaced = written.model is not None and written.model != model
    revision = recipe.revision
    if model_replaced and "recipe.revision" not in parts.values:
        # The recipe's revision is one of the model that was replaced.
        revision = None
    recipe, dropped_base = _with_its_base(recipe, settings, parts)

    fields: dict[str, Any] = dict(settings)
    fields["recipe"] = recipe.model_copy(update={"model": model, "revision": revision, "engine": None, "tp": None})
    fields["recipe_name"] = _short_name(parts.recipe_name, recipe)
    fields["model_replaced"] = model_replaced
    fields["overridden"] = (*(key.removeprefix("~") for key in parts.values), *_dotted(parts.chain[0].keys))
    fields["layer_words"] = parts.reading.layers.meanings()
    fields["engine"] = settings.engine or recipe.engine or recipe.format.engines[0]
    if recipe.tp and "tp" not in parts.values:
        fields |= {"tp": recipe.tp, "overridden": (*fields["overridden"], "tp")}
    fields["config_dir"] = parts.config_dir
    fields["dropped_base"] = dropped_base
    if checkpoint:
        fields |= {"checkpoint": checkpoint, "is_made": True, "gpu": settings.gpu or ANY_GPU}
    request = Request.model_construct(**fields)
    return request.model_copy(update={"warnings": (*parts.reading.notes, *_warnings(request, parts.chain))})


def _dotted(keys: Mapping[str, Any], section: str = "recipe") -> Iterator[str]:
    for key, value in keys.items():
        if isinstance(value, dict) and key != "layers":
            yield from _dotted(value, f"{section}.{key}")
        else:
            yield f"{section}.{key}"


def _with_its_base(recipe: Recipe, settings: Settings, parts: _Parts) -> tuple[Recipe, Base | None]:
    """Return the recipe with the base that holds after the command line, and any base that was dropped."""
    typed: dict[str, Any] = {}
    for key in ("model", "base_model", "base_revision"):
        if f"recipe.{key}" in parts.values or getattr(recipe, key) != getattr(parts.written, key):
            typed[key] = getattr(recipe, key)
    if settings.model:
        typed["model"] = settings.model
    layers = [link.keys for link in reversed(parts.chain)]
    held, dropped = held_and_dropped([*layers, typed])

    keys: dict[str, Any] = {}
    for key, value in (("base_model", held.name), ("base_revision", held.revision)):
        if value is None:
            keys[key] = None
    # A base that the command names is still compared with the digest, for a warning.
    if recipe.digests and held.digest is None and "base_model" not in typed:
        keys["digests"] = recipe.digests.model_copy(update={"base_model": None})
    return recipe.model_copy(update=keys), dropped


def _warnings(request: Request, chain: list[recipes.Link]) -> Iterator[str]:
    yield from left_out_warnings([link.file for link in chain if link.file], request)
    recipe = request.recipe
    digests = recipe.digests or Digests()
    for key in (MODEL_KEY, BASE_KEY):
        path = getattr(recipe, key.key)
        if getattr(digests, key.name) is None and any(path in link.found_by_name for link in chain):
            yield (
                f"The {key.title} is not where the recipe says. {path} is used for its name alone, since no digest "
                f"is compared. If that is another one, name yours with {key.override}=PATH."
            )


@contextmanager
def hydra_for(arguments: Sequence[str]) -> Iterator[tuple[Any, list[str]]]:
    """Give Hydra's main object and the overrides with which it composes these words, so that it can show the outcome.

    The words need name no recipe and no GPU. Their other mistakes raise RequestError, as for a job.
    """
    values, problems = overrides.split(arguments)
    if "hydra.searchpath" in values:
        message = "Hydra would read recipes and profiles there as more than data."
        raise RequestError(Problem("hydra.searchpath", message, "Use --config-dir DIR."))
    parts = _read_parts(values, problems, None)
    with _given_to_hydra(parts) as (hydra, words):
        _settings(words, parts.problems)
        yield hydra, words


def _read_parts(values: dict[str, str], problems: list[Problem], recipe_keys: Mapping[str, Any] | None) -> _Parts:
    _refuse_several_values(values)
    config_dir = gpu_profiles.config_folder(values.pop(overrides.CONFIG_DIR, None))
    recipe_name = _choice(values, "recipe", problems)
    gpu_name = _choice(values, "gpu", problems).lower()
    sentence = overrides.unquote(values.get("quantize", "")).strip()

    named = recipe_name or recipe_keys
    chain: list[recipes.Link] = []
    if named is not None:
        chain, mistakes = recipes.load_chain(named, config_dir)
        problems += mistakes
    overrides_scheme = any(key.startswith(("recipe.scheme", "recipe.goal")) for key in values)
    reading = Reading(sentence)
    recipe_data, from_sentence, mistakes = _with_sentence(recipes.merged(chain), reading, overrides_scheme)
    chain.insert(0, recipes.Link(from_sentence))
    problems += mistakes
    written = without_deleted_patterns(Recipe(**recipe_data), values)
    has_recipe = named is not None or bool(sentence) or overrides_scheme

    if gpu_name:
        try:
            gpu_profiles.load(gpu_name, config_dir)
        except RequestError as error:
            problems += error.problems
            # Any shipped profile will do for finding the other mistakes.
            gpu_name = "cpu"
            config_dir = None

    for_hydra, mistakes = overrides.for_hydra(values)
    problems += mistakes
    return _Parts(values, config_dir, recipe_name, written, chain, reading, has_recipe, gpu_name, for_hydra, problems)


def _choice(values: dict[str, str], group: str, problems: list[Problem]) -> str:
    """Take the choice of a recipe or of a GPU out of `values`, and return it. It is empty if there is none."""
    name = overrides.unquote(values.pop(group, ""))
    expected = values.pop(f"~{group}", "")
    if expected:
        problems.append(Problem(group, f"It is not {expected}, so it cannot be deleted.", f"Use ~{group} alone."))
    return name


def _refuse_several_values(values: dict[str, str]) -> None:
    for key in ("recipe", "gpu"):
        value = values.get(key, "")
        # With a dot, it may be a file that has a comma in its name.
        if "," in value and "." not in value:
            raise RequestError(Problem(key, f"{value} is several values.", "For a sweep, add -m."))


def _with_sentence(
    from_file: dict[str, Any], reading: Reading, overrides_scheme: bool
) -> tuple[dict[str, Any], dict[str, Any], list[Problem]]:
    """Return a recipe's keys extended by the request in words, the keys that those words set, and their mistakes."""
    from_sentence = reading.recipe_keys(from_file, overrides_scheme)
    from_sentence, wrong_values = without_mistakes(Recipe, from_sentence, "quantize")
    if "exclude_layers" in from_sentence:
        # "exclude X" adds to what the recipe excludes, where any other list would replace it.
        already_excluded = Recipe(**from_file).exclude_layers
        from_sentence["exclude_layers"] = [*already_excluded, *from_sentence["exclude_layers"]]
    return recipes.extend(from_file, from_sentence), from_sentence, reading.problems + wrong_values


def _short_name(recipe_name: str, recipe: Recipe) -> str:
    if recipe_name:
        return recipes.short_name(recipe_name)
    if recipe.scheme:
        return recipe.scheme
    if recipe.goal:
        return "auto"
    return ""


def _no_scheme(parts: _Parts) -> Problem:
    if "~recipe.scheme" in parts.values or "~recipe.goal" in parts.values:
        return Problem("recipe", "Without what was deleted, it names no scheme.", "Add one, as in recipe.scheme=fp8.")
    if "quantize" in parts.values and not parts.recipe_name:
        fix = "Add one: `fp8`, or `attention in fp8` for those layers alone."
        return Problem("quantize", " ".join(["It names no scheme.", *parts.reading.notes]), fix)
    return Problem(parts.recipe_name or "recipe", "It names no scheme.", "Add `scheme: fp8` or `extends: fp8` to it.")


def _missing(key: str, example: str) -> Problem:
    return Problem(key, "None is given.", f"Add one such as {key}={example}; `hyperquant list` shows them all.")


@contextmanager
def _given_to_hydra(parts: _Parts) -> Iterator[tuple[Any, list[str]]]:
    """Give Hydra's main object, and all of the overrides for it. Hydra's errors in the block become RequestError."""
    # Hydra gets checked data, never the recipe's file: its own loader would read the environment,
    # follow `defaults` lists and let the file write outside `recipe`.
    with our_hydra(parts.config_dir) as hydra:
        try:
            name = re.sub(r"[^\w-]", "_", _short_name(parts.recipe_name, parts.written)) or "empty"
            ConfigStore.instance().store(group="recipe", name=name, node=parts.written.model_dump(mode="json"))
            words = [f"recipe={overrides.as_text(name)}"]
            if parts.gpu_name:
                words.append(f"gpu={overrides.as_text(parts.gpu_name)}")
            try:
                words = checked([*words, *parts.hydra_overrides])
            except RequestError as error:
                raise RequestError(*parts.problems, *error.problems) from error
            yield hydra, words
        except (HydraException, OmegaConfBaseException) as error:
            problem = Problem("command line", f"{first_line(error)}.", "Give the whole list or mapping instead.")
            if any(key.startswith("hydra") for key in parts.values):
                problem = Problem("hydra", f"{first_line(error)}.", "`--cfg hydra` alone shows Hydra's keys.")
            raise RequestError(*parts.problems, problem) from error


def _settings(words: list[str], problems: list[Problem]) -> Settings:
    """Have Hydra compose the words, and check the outcome. Its mistakes are raised together with `problems`."""
    composed = cast(dict[str, Any], OmegaConf.to_container(compose("config", words), resolve=False))
    data = with_defaults(composed)
    if not any(word.startswith("gpu=") for word in words):
        # With no GPU, keys of its profile have nothing to be checked against.
        data["gpu"] = None
    elif isinstance(data["gpu"], dict):
        data["gpu"] = gpu_profiles.normalized(data["gpu"])
    _, mistakes = without_mistakes(Settings, data, "command line")
    if problems or mistakes:
        raise RequestError(*problems, *mistakes)
    settings = Settings(**data)
    if settings.gpu:
        mistakes = gpu_profiles.impossible_values(settings.gpu, "command line: gpu.")
    if mistakes:
        raise RequestError(*mistakes)
    return settings


def without_deleted_patterns(recipe: Recipe, values: dict[str, str]) -> Recipe:
    """Return the recipe without the patterns that `values` delete from `layers`, and take those words out of `values`.

    Hydra cannot do this, since its keys hold no * or colon, and end at a dot.
    """
    layers = dict(recipe.layers)
    for key, expected in list(values.items()):
        pattern = key.removeprefix(_IN_LAYERS)
        if key.startswith(_IN_LAYERS) and pattern in layers and expected.lower() in ("", layers[pattern].lower()):
            del layers[pattern]
            del values[key]
    return recipe.model_copy(update={"layers": layers})


def checked(hydra_overrides: list[str]) -> list[str]:
    """Return the overrides without the deletions of keys that are unset, which Hydra would refuse.

    Raises RequestError for each key that does not exist or has another value. Hydra must be set up.
    """
    kept: list[str] = []
    problems = []
    for word in hydra_overrides:
        if not word.startswith("~"):
            kept.append(word)
            continue
        key, _, typed = word[1:].partition("=")
        config = compose("config", kept, return_hydra_config=True)
        value = OmegaConf.select(config, key, throw_on_resolution_failure=False)
        if OmegaConf.is_list(OmegaConf.select(config, key.rpartition(".")[0], throw_on_resolution_failure=False)):
            problems.append(Problem(key, "Hydra cannot delete from a list.", "Give the whole list instead."))
        elif value is None:
            problems += _unknown_key(key)
        elif typed and overrides.parsed(word) != value:
            message = f"It is {shorten(str(value))} and not {shorten(typed)}, so it cannot be deleted."
            problems.append(Problem(key, message, f"~{key} deletes it whatever it is."))
        else:
            kept.append(word)
    if problems:
        raise RequestError(*problems)
    return kept


def with_defaults(data: dict[str, Any]) -> dict[str, Any]:
    """Return a composed config with the defaults of its deleted keys. Those of a recipe are left to its schema."""
    defaults: dict[str, Any] = deepcopy(read_conf("config"))
    del defaults["defaults"]
    defaults["gpu"] = {"memory_gb": None, "bandwidth_gb_s": None}
    filled = defaults | data
    for key, value in defaults.items():
        if isinstance(value, dict) and isinstance(filled[key], dict):
            filled[key] = value | filled[key]
    return filled


def _unknown_key(key: str) -> list[Problem]:
    schema: type[BaseModel] | None = Settings
    for part in key.split("."):
        if schema is None:
            return [Problem(key, "There is no such entry to delete.", "--cfg job shows what there is.")]
        if part not in schema.model_fields:
            fix = suggest(part, schema.model_fields)
            if schema is Settings and part in Recipe.model_fields:
                fix = f"Did you mean ~recipe.{key}?"
            return [Problem(key, "There is no such key to delete.", fix)]
        schema = section(schema, part)
    return []
