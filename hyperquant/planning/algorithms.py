"""Which algorithms can run on a model, with which schemes, and in which order."""

from collections.abc import Iterator

from hyperquant.config import catalog
from hyperquant.config.schema import Recipe
from hyperquant.core.errors import Problem, some
from hyperquant.model.checkpoint import Checkpoint

SMOOTHING = ("smoothquant", "autosmoothquant", "awq", "balance")
ERROR_FEEDBACK = ("gptq", "gptaq", "qronos")
_STAGES = (("rotation",), SMOOTHING, ("clip",), ERROR_FEEDBACK)
_KEY = "recipe.algorithm"


def check_combination(recipe: Recipe) -> Iterator[Problem]:
    stages = [next(n for n, stage in enumerate(_STAGES) if name in stage) for name in recipe.algorithm]
    if stages != sorted(set(stages)):
        fix = f"List at most one of each, in this order: {'; '.join(map(', '.join, _STAGES))}."
        yield Problem(_KEY, f"In [{', '.join(recipe.algorithm)}], one algorithm would undo another.", fix)
    if "clip" in recipe.algorithm and "gptq" not in recipe.algorithm:
        yield Problem(_KEY, "clip chooses the scales that gptq rounds to.", "Write [clip, gptq].")
    for name in {recipe.scheme, *recipe.layers.values()}:
        if (
            name in catalog.schemes()
            and catalog.schemes()[name].two_stage
            and set(recipe.algorithm) - {"rotation", "smoothquant", "balance"}
        ):
            message = f"Quark cannot search or correct {name}, which has two stages of scales."
            yield Problem(_KEY, message, "Use rotation, smoothquant or balance, or another scheme.")
        elif name and name.startswith("mxfp6") and set(recipe.algorithm) & {"gptaq", "qronos"}:
            yield Problem(
                _KEY, f"Quark's error feedback cannot round to {name}.", "Use gptq or awq, or another scheme."
            )


def without_balance_if_unknown(recipe: Recipe, source: Checkpoint) -> tuple[Recipe, list[str]]:
    """The general recipes use it, and they are for any model."""
    if "balance" not in recipe.algorithm or catalog.family_of(source.setting("model_type")):
        return recipe, []
    rest = tuple(name for name in recipe.algorithm if name != "balance")
    warning = f"balance is left out, since it has no config for the model type {source.model_type}."
    return recipe.model_copy(update={"algorithm": rest}), [warning]


def check_model(recipe: Recipe, source: Checkpoint) -> Iterator[Problem]:
    family = catalog.family_of(source.setting("model_type"))
    for name in recipe.algorithm:
        if name in ("rotation", *SMOOTHING) and not (family and (family.rotates or name != "rotation")):
            message = f"{name} has no config for the model type {source.model_type}."
            yield Problem(_KEY, message, f"Use {some(ERROR_FEEDBACK)}, which need none.")
