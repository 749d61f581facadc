"""Composes a recipe, a GPU profile and overrides into one typed request. DictConfig ends here.

Hydra's ~KEY deletes a key so that it has its default again, and ~KEY=VALUE does so only for VALUE.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hydra import compose
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel

from hyperquant.config import gpu_profiles, hub_recipe, overrides, recipes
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
from hyperquant.core.locations import absolute


class _Command:
    """What a command's words name, read and checked, and the mistakes so far. Hydra has yet to merge it."""

    def __init__(self, values: dict[str, str], problems: list[Problem], recipe_keys: Mapping[str, Any] | None) -> None:
        self.values = values
        """The overrides. What Hydra is not to be given as it was typed is taken out as it is read."""
        self.problems = problems
        self.recipe_name = self._choice("recipe")
        gpu_name = self._choice("gpu")
        self.config_dir = gpu_profiles.config_folder(values.pop(overrides.CONFIG_DIR, None))

        named = self.recipe_name or recipe_keys
        self.chain = [] if named is None else recipes.load_chain(named, self.config_dir, problems)
        """The recipes that it is made of. The first is the request in words."""
        sentence = overrides.unquote(values.get("quantize", "")).strip()
        self.reading = Reading(sentence)
        overrides_scheme = any(key.startswith(("recipe.scheme", "recipe.goal")) for key in values)
        self.has_recipe = named is not None or bool(sentence) or overrides_scheme
        self.written = self._without_deleted_patterns(self._with_sentence(overrides_scheme))
        """The recipe before any override."""

        try:
            self.gpu = gpu_profiles.load(gpu_name, self.config_dir) if gpu_name else None
        except RequestError as error:
            problems += error.problems
            # Any shipped profile will do for finding the other mistakes.
            self.gpu, self.config_dir = gpu_profiles.load("cpu", None), None
        self._overrides = overrides.for_hydra(values, problems)

    def _choice(self, group: str) -> str:
        """Return the name of the recipe or of the GPU. It is empty if there is none."""
        value = self.values.pop(group, "")
        # With a dot, it may be a file that has a comma in its name.
        if "," in value and "." not in value:
            raise RequestError(Problem(group, f"{value} is several values.", "For a sweep, add -m."))
        expected = self.values.pop(f"~{group}", "")
        if expected:
            message = f"It is not {expected}, so it cannot be deleted."
            self.problems.append(Problem(group, message, f"Use ~{group} alone."))
        return overrides.unquote(value)

    def _with_sentence(self, overrides_scheme: bool) -> Recipe:
        """Return the chain's recipe extended by the request in words, which becomes the chain's first link."""
        from_file = recipes.merged(self.chain)
        keys, mistakes = without_mistakes(Recipe, self.reading.recipe_keys(from_file, overrides_scheme), "quantize")
        self.problems += self.reading.problems + mistakes
        if "exclude_layers" in keys:
            # "exclude X" adds to what the recipe excludes, where any other list would replace it.
            keys["exclude_layers"] = [*Recipe(**from_file).exclude_layers, *keys["exclude_layers"]]
        self.chain.insert(0, recipes.Link(keys))
        return Recipe(**recipes.extend(from_file, keys))

    def _without_deleted_patterns(self, recipe: Recipe) -> Recipe:
        """Hydra cannot delete from `layers`, since its keys hold no * or colon, and end at a dot."""
        layers = {}
        for pattern, scheme in recipe.layers.items():
            deletion = f"~recipe.layers.{pattern}"
            if deletion in self.values and self.values[deletion].lower() in ("", scheme.lower()):
                del self.values[deletion]
            else:
                layers[pattern] = scheme
        return recipe.model_copy(update={"layers": layers})

    @contextmanager
    def composed(self) -> Iterator[tuple[Settings, Any, list[str]]]:
        """Give the checked settings, Hydra's main object, and the overrides with which it has composed them.

        This raises RequestError with all mistakes so far. Hydra's errors in the block become one too.
        """
        with our_hydra(self.config_dir) as hydra:
            try:
                # Hydra gets checked data, never the recipe's file: its own loader would read the environment,
                # follow `defaults` lists and let the file write outside `recipe`.
                name = re.sub(r"[^\w-]", "_", self.short_name(self.written)) or "empty"
                ConfigStore.instance().store(group="recipe", name=name, node=self.written.model_dump(mode="json"))
                words = [f"recipe={overrides.as_text(name)}"]
                if self.gpu:
                    words.append(f"gpu={overrides.as_text(self.gpu.name)}")
                words = self._with_checked_deletions([*words, *self._overrides])
                yield self._settings(words), hydra, words
            except (HydraException, OmegaConfBaseException) as error:
                problem = Problem("command line", f"{first_line(error)}.", "Give the whole list or mapping instead.")
                if any(key.startswith("hydra") for key in self.values):
                    problem = Problem("hydra", f"{first_line(error)}.", "`--cfg hydra` alone shows Hydra's keys.")
                raise RequestError(*self.problems, problem) from error

    def _with_checked_deletions(self, words: list[str]) -> list[str]:
        """Leave out the deletions of keys that are unset, which Hydra would refuse, and refuse those that are wrong."""
        kept: list[str] = []
        problems = []
        for word in words:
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
            raise RequestError(*self.problems, *problems)
        return kept

    def _settings(self, words: list[str]) -> Settings:
        composed = cast(dict[str, Any], OmegaConf.to_container(compose("config", words), resolve=False))
        # A deleted key has its default again. Those of a recipe and of a GPU are left to their schemas.
        defaults = {key: value for key, value in read_conf("config").items() if key != "defaults"}
        data = defaults | composed
        if isinstance(data["bench"], dict):
            data["bench"] = defaults["bench"] | data["bench"]
        if self.gpu is None:
            # With no GPU, keys of its profile have nothing to be checked against.
            data["gpu"] = None
        else:
            data["gpu"] = gpu_profiles.normalized(data["gpu"])
        _, mistakes = without_mistakes(Settings, data, "command line")
        if self.problems or mistakes:
            raise RequestError(*self.problems, *mistakes)
        settings = Settings(**data)
        if settings.gpu and (mistakes := gpu_profiles.impossible_values(settings.gpu, "command line: gpu.")):
            raise RequestError(*mistakes)
        return settings

    def short_name(self, recipe: Recipe) -> str:
        """Return what results and folders call the recipe."""
        if hub_recipe.is_on_the_hub(self.recipe_name):
            return Path(self.recipe_name.partition("@")[0]).name
        if self.recipe_name:
            return absolute(self.recipe_name).stem
        return recipe.scheme or ("auto" if recipe.goal else "")


@contextmanager
def hydra_for(arguments: Sequence[str]) -> Iterator[tuple[Any, list[str]]]:
    """Give Hydra's main object and the overrides with which it composes these words, so that it can show the outcome.

    The words need name no recipe and no GPU. Their other mistakes raise RequestError, as for a job.
    """
    values, problems = overrides.split(arguments)
    if "hydra.searchpath" in values:
        message = "Hydra would read recipes and profiles there as more than data."
        raise RequestError(Problem("hydra.searchpath", message, "Use --config-dir DIR."))
    with _Command(values, problems, None).composed() as (_, hydra, words):
        yield hydra, words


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
    command = _Command(values, problems, recipe_keys)
    if needs_recipe and not command.has_recipe:
        command.problems.append(_missing("recipe", "fp8"))
    if not command.gpu and not checkpoint:
        command.problems.append(_missing("gpu", "mi300x"))
    with command.composed() as (settings, _, _):
        recipe = settings.recipe or command.written
    if command.has_recipe and recipe.scheme is None and recipe.goal is None and not checkpoint:
        raise RequestError(_no_scheme(command))

    model = settings.model or recipe.model
    model_replaced = command.written.model not in (None, model)
    revision = recipe.revision
    if model_replaced and "recipe.revision" not in command.values:
        # The recipe's revision is one of the model that was replaced.
        revision = None
    recipe, dropped_base = _with_its_base(recipe, settings, command)

    fields: dict[str, Any] = dict(settings)
    fields["recipe"] = recipe.model_copy(update={"model": model, "revision": revision, "engine": None, "tp": None})
    fields["recipe_name"] = command.short_name(recipe)
    fields["model_replaced"] = model_replaced
    fields["overridden"] = (*(key.removeprefix("~") for key in command.values), *_dotted(command.chain[0].keys))
    fields["layer_words"] = command.reading.layers.meanings()
    fields["engine"] = settings.engine or recipe.engine or recipe.format.engines[0]
    if recipe.tp and "tp" not in command.values:
        fields |= {"tp": recipe.tp, "overridden": (*fields["overridden"], "tp")}
    fields["config_dir"] = command.config_dir
    fields["dropped_base"] = dropped_base
    if checkpoint:
        fields |= {"checkpoint": checkpoint, "is_made": True, "gpu": settings.gpu or ANY_GPU}
    request = Request.model_construct(**fields)
    return request.model_copy(update={"warnings": (*command.reading.notes, *_warnings(request, command.chain))})


def _dotted(keys: Mapping[str, Any], section: str = "recipe") -> Iterator[str]:
    for key, value in keys.items():
        if isinstance(value, dict) and key != "layers":
            yield from _dotted(value, f"{section}.{key}")
        else:
            yield f"{section}.{key}"


def _with_its_base(recipe: Recipe, settings: Settings, command: _Command) -> tuple[Recipe, Base | None]:
    """Return the recipe with the base that holds after the command line, and any base that was dropped."""
    typed: dict[str, Any] = {}
    for key in ("model", "base_model", "base_revision"):
        if f"recipe.{key}" in command.values or getattr(recipe, key) != getattr(command.written, key):
            typed[key] = getattr(recipe, key)
    if settings.model:
        typed["model"] = settings.model
    layers = [link.keys for link in reversed(command.chain)]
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


def _no_scheme(command: _Command) -> Problem:
    if "~recipe.scheme" in command.values or "~recipe.goal" in command.values:
        return Problem("recipe", "Without what was deleted, it names no scheme.", "Add one, as in recipe.scheme=fp8.")
    if "quantize" in command.values and not command.recipe_name:
        fix = "Add one: `fp8`, or `attention in fp8` for those layers alone."
        return Problem("quantize", " ".join(["It names no scheme.", *command.reading.notes]), fix)
    return Problem(command.recipe_name or "recipe", "It names no scheme.", "Add `scheme: fp8` or `extends: fp8` to it.")


def _missing(key: str, example: str) -> Problem:
    return Problem(key, "None is given.", f"Add one such as {key}={example}; `hyperquant list` shows them all.")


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
