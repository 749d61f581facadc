"""A run's recipe.yaml: the resolved recipe, the digests of its local files, and the command that repeats it."""

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from hyperquant.config import gpu_profiles, overrides, recipes
from hyperquant.config.digests import Digests
from hyperquant.config.first_line import command_in
from hyperquant.config.portable import before_the_move, relative_path, with_relative_paths
from hyperquant.config.schema import Recipe, Request
from hyperquant.core.conf import read_conf
from hyperquant.core.errors import RequestError, some
from hyperquant.core.locations import absolute
from hyperquant.core.run_files import RECIPE

# The command's keys and sections, in their order. Any other is not carried over from a stored file.
_COMMAND_KEYS = ("gpu", "engine", "tp", "dp", "context", "task_dir", "workers", "allow_emulated", "trust_remote_code")
_TASK_SETTINGS = ("limit", "num_fewshot", "chat_template")
_TEXT_SETTINGS = ("text", "samples", "seq_len", "seed", "subset", "split", "column")


@dataclass(frozen=True)
class SavedRecipe:
    """Its paths are absolute until it is written."""

    recipe: Recipe
    command: dict[str, str]
    """The overrides that no recipe may set, and the engine and tp."""
    takes_digests: bool = True
    """If not, what its local files held is not known, so they keep their absolute paths after a later evaluation."""

    @classmethod
    def of(cls, request: Request, digests: Digests) -> "SavedRecipe":
        """What repeats this resolved request."""
        return cls(_with_digests(request.recipe, digests), _settings_beside_the_recipe(request))

    @classmethod
    def read(cls, folder: Path) -> "SavedRecipe":
        """What is stored in a run's folder. Raises RequestError if it cannot be read."""
        data, problems = recipes.load(str(folder / RECIPE))
        if problems:
            raise RequestError(*problems)
        words = command_in(folder / RECIPE)
        command = {key: value for key, value in words.items() if _section(key) in _COMMAND_KEYS}
        if "task_dir" in command:
            tasks = absolute(command["task_dir"], folder)
            original = before_the_move(command["task_dir"], folder)
            if not tasks.is_dir() and original and original.is_dir():
                tasks = original
            command["task_dir"] = str(tasks)
        command |= {key: str(value) for key in ("engine", "tp") if (value := data.pop(key, None))}
        return cls(Recipe(**data), command)

    def text(self, folder: Path | None, address: str = f"./{RECIPE}") -> str:
        """The file for a run in `folder`. For no folder it is one to publish at `address`, which names no folders."""
        command = dict(self.command)
        if "task_dir" in command:
            command["task_dir"] = relative_path(command["task_dir"], folder)
        words = _words(address, command)
        if not self.recipe.scheme and not self.recipe.goal:
            # The run is of a checkpoint that was quantized elsewhere, so there is nothing to make again.
            words = ["hyperquant", "evaluate", ".", *(word for word in words if word.startswith("task_dir="))]
        # The format's usual engine goes unsaid, so that an override can still choose another format.
        engine = command.get("engine") if command.get("engine") != self.recipe.format.engines[0] else None
        recipe = self.recipe.model_copy(update={"engine": engine, "tp": int(command.get("tp", 0)) or None})
        return recipes.dump(with_relative_paths(recipe, folder), shlex.join(words))

    def command_with(self, override: str, folder: Path) -> str:
        """The command that repeats the run in `folder` with one more override, from any working directory."""
        return shlex.join([*_words(str(folder / RECIPE), self.command), override])

    def after(self, earlier: "SavedRecipe", has_scores: bool) -> "SavedRecipe":
        """This recipe of a later evaluation, with all that still holds of the run's earlier one.

        The result keeps the figures that are not measured again, so the recipe goes on asking for them. `has_scores`
        says whether the earlier tasks were ever scored.
        """
        before = earlier.recipe.evaluation
        now = self.recipe.evaluation
        old = earlier.recipe.digests or Digests()
        new = self.recipe.digests or Digests()
        kept: dict[str, object] = {}
        digests: dict[str, object] = {"calibration": old.calibration}
        if now.text is None and before.text:
            kept |= {key: getattr(before, key) for key in _TEXT_SETTINGS}
            digests["evaluation"] = old.evaluation
        if has_scores and now.perplexity is None:
            kept["perplexity"] = before.perplexity
            digests["perplexity"] = old.perplexity
        if has_scores:
            kept["tasks"] = tuple(dict.fromkeys((*before.tasks, *now.tasks)))
            digests["tasks"] = {name: value for name, value in old.tasks.items() if name not in now.tasks} | new.tasks
        if has_scores and not now.tasks:
            kept |= {key: getattr(before, key) for key in _TASK_SETTINGS}

        # How the weights were made does not change.
        made = {"calibration": earlier.recipe.calibration, "device": earlier.recipe.device}
        recipe = self.recipe.model_copy(update={**made, "evaluation": now.model_copy(update=kept)})
        recipe = _with_digests(recipe, new.model_copy(update=digests) if earlier.takes_digests else Digests())
        return replace(earlier, recipe=recipe, command=earlier.command | self.command)

    def changes_since(self, earlier: "SavedRecipe", has_scores: bool) -> Iterator[str]:
        """Yields a warning for each file that has changed under its name, and for tasks scored with other settings."""
        before = earlier.recipe.evaluation
        now = self.recipe.evaluation
        old = earlier.recipe.digests or Digests()
        new = self.recipe.digests or Digests()
        compared = []
        if now.text == before.text:
            compared.append((now.text, old.evaluation, new.evaluation))
        if now.perplexity == before.perplexity:
            compared.append((now.perplexity, old.perplexity, new.perplexity))
        for task, digest in new.tasks.items():
            compared.append((f"The task {task}", old.tasks.get(task), digest))
        for name, old_digest, new_digest in compared:
            if old_digest and old_digest != new_digest:
                yield f"{name} has changed since this run was last measured on it. The figures are for it as it is now."

        earlier_tasks = [task for task in before.tasks if task not in now.tasks]
        changed = [key for key in _TASK_SETTINGS if getattr(before, key) != getattr(now, key)]
        settings = [f"{key}={json.dumps(getattr(before, key))}" for key in changed]
        if has_scores and now.tasks and earlier_tasks and settings:
            yield (
                f"The scores of {some(earlier_tasks)} were measured with {', '.join(settings)}. {RECIPE} has one set "
                "of such keys for all of its tasks, and now has this evaluation's."
            )


def _settings_beside_the_recipe(request: Request) -> dict[str, str]:
    """The overrides that a command needs to make the same model again, beside the resolved recipe."""
    command, _ = overrides.split(overrides.for_gpu(request.gpu.name, gpu_profiles.unless_shipped(request.gpu)))
    command["engine"] = request.engine
    for key in ("tp", "dp", "context", "allow_emulated", "trust_remote_code"):
        if getattr(request, key) != read_conf("config")[key]:
            command[key] = str(getattr(request, key)).lower()
    if request.task_dir:
        command["task_dir"] = str(absolute(request.task_dir))
    # With an algorithm, their number bears on the bytes.
    if (request.workers or 1) > 1 and request.recipe.algorithm:
        command["workers"] = str(request.workers)
    return command


def _words(address: str, command: dict[str, str]) -> list[str]:
    keys = sorted(command, key=lambda key: _COMMAND_KEYS.index(_section(key)))
    return ["hyperquant", f"recipe={address}", *(f"{key}={command[key]}" for key in keys)]


def _section(key: str) -> str:
    return key.partition(".")[0]


def _with_digests(recipe: Recipe, digests: Digests) -> Recipe:
    return recipe.model_copy(update={"digests": digests if digests.model_dump() else None})
