"""Settles what a request's words for layers mean in one model, and says where that may be a surprise."""

from collections.abc import Iterator

from hyperquant.config import layer_words
from hyperquant.config.layer_words import LayerWords
from hyperquant.config.rewording import said_elsewhere
from hyperquant.config.schema import Recipe, Request
from hyperquant.config.sentence import reading_of
from hyperquant.core.errors import Problem, RequestError, some
from hyperquant.model.layer import Layer
from hyperquant.planning.selection import ROLE_WORDS, Names


def with_words_settled(request: Request, names: Names) -> tuple[Request, list[str]]:
    """The request with a role for each word that is no module's name in this model, and the warnings on its words.

    Raises RequestError if a word that stands where a layer should names a GPU or an engine.
    """
    if not request.quantize:
        return request, []
    words = reading_of(request.quantize).layer_words
    recipe = request.recipe
    as_names = [pattern for pattern in words if pattern in (*recipe.layers, *recipe.exclude_layers)]
    as_roles = []
    # Where a pattern that matches nothing is only a warning, it is passed over, as it has always been.
    if not request.model_replaced and not request.params:
        _refuse_other_things(recipe, names)
        for pattern in as_names:
            if _is_idle(pattern, recipe, names) and _has_any(layer_words.roles_of(pattern, words), names):
                as_roles.append(pattern)

    warnings: list[str] = []
    for pattern, word in words.items():
        if pattern not in as_names and _are_all_lacking(layer_words.roles_of(pattern, words), names):
            warnings.append(f"The model has no {word}, so what the request says of them is passed over.")
        elif pattern in as_names and not _is_idle(pattern, recipe, names):
            warnings += _differences(pattern, words, names)

    keys = {"include_layers": recipe.include_layers, "exclude_layers": recipe.exclude_layers, "layers": recipe.layers}
    recipe = recipe.model_copy(update=layer_words.with_roles(keys, as_roles, words))
    return request.model_copy(update={"recipe": _with_a_scheme_in_use(recipe, words, names)}), warnings


def _refuse_other_things(recipe: Recipe, names: Names) -> None:
    """As in "fp8 for mi300x", which has the form of "fp8 for attention"."""
    for pattern in (*recipe.include_layers, *recipe.layers):
        word = pattern.removeprefix("*")
        fix = said_elsewhere(word)
        if fix and names.find(pattern) is None:
            raise RequestError(Problem("quantize", f"'{word}' is no layer of the model.", fix))


def _is_idle(pattern: str, recipe: Recipe, names: Names) -> bool:
    """Whether the pattern, as a name, would have the request refused."""
    if pattern in recipe.exclude_layers:
        return names.find(pattern) is None
    return not any(layer.can_be_quantized for layer in names.find_all([pattern]))


def _has_any(roles: list[str], names: Names) -> bool:
    """An embedding is found, though it is no layer. A role is always found, even if it has no layers."""
    return any(names.find(role) or (role.startswith("*") and names.find(role) is not None) for role in roles)


def _are_all_lacking(roles: list[str], names: Names) -> bool:
    """A pattern that matches nothing is not passed over, but refused like any other."""
    return bool(roles) and all(role in ROLE_WORDS and not names.find(role) for role in roles)


def _differences(pattern: str, words: LayerWords, names: Names) -> Iterator[str]:
    """Yields a warning if, in this model, a word means other layers as a name than as roles."""
    by_name = _ordinary(names.find_all([pattern]))
    by_role = _ordinary(names.find_all(layer_words.roles_of(pattern, words)))
    differences = []
    if by_name - by_role:
        differences.append(f"also covers {some(sorted(by_name - by_role), 1)}")
    if by_role - by_name:
        differences.append(f"leaves out {some(sorted(by_role - by_name), 1)}")
    meaning = layer_words.meaning_of(words[pattern])
    if meaning and differences:
        yield (
            f"'{words[pattern]}' was taken to mean the modules that are named {pattern}, which in this model "
            f"{', and '.join(differences)}. To choose layers by what they are instead, write `{meaning.plain_words}`."
        )


def _ordinary(layers: set[Layer]) -> set[str]:
    return {layer.name for layer in layers if layer.is_quantized_by_default}


def _with_a_scheme_in_use(recipe: Recipe, words: LayerWords, names: Names) -> Recipe:
    """If the model lacks the layers of the clause that gave the main scheme, the next clause gives it."""
    spoken = set()
    for pattern in words:
        spoken.update(layer_words.roles_of(pattern, words))
    included = recipe.include_layers
    if not included or not spoken.issuperset(included) or names.find_all(included):
        return recipe
    others = {}
    for pattern, scheme in recipe.layers.items():
        if pattern not in spoken or names.find(pattern):
            others[pattern] = scheme
    if not others or recipe.goal:
        return recipe
    return recipe.model_copy(update=layer_words.led_by_first_scheme(others))
