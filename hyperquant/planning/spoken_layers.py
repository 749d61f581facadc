"""Settles what a request's words for layers mean in one model, and says where that may be a surprise."""

from collections.abc import Iterator

from hyperquant.config import layer_words
from hyperquant.config.layer_words import LayerWords
from hyperquant.config.rewording import known_advice
from hyperquant.config.schema import Recipe, Request
from hyperquant.config.sentence import Reading, reading_of
from hyperquant.core.errors import Problem, RequestError, some
from hyperquant.model.layer import Layer
from hyperquant.planning.selection import ROLE_WORDS, Names


def with_words_settled(request: Request, names: Names) -> tuple[Request, list[str]]:
    """The request with a role for each word that is no module's name in this model, and the warnings on its words.

    Raises RequestError if a word that stands where a layer should names something else, such as a GPU.
    """
    if not request.quantize:
        return request, []
    reading = reading_of(request.quantize)
    words = reading.layer_words
    recipe = request.recipe
    as_names = [pattern for pattern in words if pattern in (*recipe.layers, *recipe.exclude_layers)]
    as_roles = []
    # Where a pattern that matches nothing is only a warning, it is passed over, as it has always been.
    is_tolerant = request.model_replaced or bool(request.params)
    warnings = _other_things(reading, recipe, names, is_tolerant)
    if not is_tolerant:
        for pattern in as_names:
            if _is_idle(pattern, recipe, names) and _has_any(layer_words.roles_of(pattern, words), names):
                as_roles.append(pattern)

    for pattern, word in words.items():
        if pattern not in as_names and _are_all_lacking(layer_words.roles_of(pattern, words), names):
            warnings.append(f"The model has no {word}, so what the request says of them is passed over.")
        elif pattern in as_names and not _is_idle(pattern, recipe, names):
            warnings += _differences(pattern, words, names)

    layers = recipe.layers
    if as_roles:
        layers = layer_words.specific_last(layers, reading.keys.get("layers", ()), words)
    keys = {"include_layers": recipe.include_layers, "exclude_layers": recipe.exclude_layers, "layers": layers}
    recipe = recipe.model_copy(update=layer_words.with_roles(keys, as_roles, words))
    recipe = _with_a_scheme_in_use(recipe, words, names)
    warnings += _overruled(recipe, words, names)
    return request.model_copy(update={"recipe": recipe}), warnings


def _other_things(reading: Reading, recipe: Recipe, names: Names, is_tolerant: bool) -> list[str]:
    """Refuses "fp8 for mi300x", which has the form of "fp8 for attention", or warns where it has always passed."""
    in_force = (*recipe.include_layers, *recipe.layers, *recipe.exclude_layers)
    warnings = []
    for key in ("include_layers", "layers", "exclude_layers"):
        for pattern in reading.keys.get(key, ()):
            word = pattern.removeprefix("*")
            if pattern not in in_force or pattern in reading.layer_words or names.find(pattern) is not None:
                continue
            fix = known_advice(word)
            if not fix:
                continue
            problem = Problem("quantize", f"'{word}' is no layer of the model.", fix)
            if not is_tolerant or not reading.is_plain or pattern in recipe.include_layers:
                raise RequestError(problem)
            warnings.append(str(problem))
    return warnings


def _overruled(recipe: Recipe, words: LayerWords, names: Names) -> Iterator[str]:
    """Yields a warning for each clause or pattern whose layers all get another scheme from later ones."""
    in_order = list(recipe.layers.items())
    if recipe.scheme:
        in_order[:0] = [(pattern, recipe.scheme) for pattern in recipe.include_layers if pattern not in recipe.layers]
    said_as = dict(words)
    for pattern, word in words.items():
        said_as.update(dict.fromkeys(layer_words.roles_of(pattern, words), word))

    asked: dict[tuple[str, str], set[str]] = {}
    given: dict[str, str] = {}
    for pattern, scheme in in_order:
        layers = _ordinary(names.find_all([pattern]))
        asked.setdefault((said_as.get(pattern, pattern), scheme), set()).update(layers)
        given.update(dict.fromkeys(layers, scheme))
    for (word, scheme), layers in asked.items():
        instead = {given[layer] for layer in layers}
        if layers and scheme not in instead:
            yield (
                f"'{word}' in {scheme} has no effect, since what comes after it puts all of those layers in "
                f"{' or '.join(sorted(instead))}. To keep it, say it last in the request."
            )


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
