"""Holds a request's words for layers against one model, and says where they find nothing."""

from collections.abc import Iterator

from hyperquant.config import layer_words
from hyperquant.config.layer_words import LayerWords
from hyperquant.config.rewording import known_advice
from hyperquant.config.schema import Recipe, Request
from hyperquant.config.sentence import Reading, reading_of
from hyperquant.core.errors import Problem, RequestError
from hyperquant.model.layer import Layer
from hyperquant.planning.selection import ROLE_WORDS, Names


def check_words(request: Request, names: Names) -> list[str]:
    """Returns the warnings on the request's words for layers.

    Raises RequestError if a word that stands where a layer should names something that the model lacks, such as a GPU.
    """
    if not request.quantize:
        return []
    reading = reading_of(request.quantize)
    words = reading.layer_words
    _refuse_other_things(reading, request.recipe, names)
    warnings = []
    for pattern, word in words.items():
        if not _are_all_lacking(layer_words.roles_of(pattern, words), names):
            continue
        if pattern in reading.keys.get("layers", ()):
            raise RequestError(Problem("quantize", f"This model has no {word} to quantize.", "Leave that clause out."))
        warnings.append(f"The model has no {word}, so what the request says of them is passed over.")
    return [*warnings, *_overruled(request.recipe, words, names)]


def _refuse_other_things(reading: Reading, recipe: Recipe, names: Names) -> None:
    """Refuses "fp8 for mi300x", which has the form of "fp8 for attention"."""
    in_force = (*recipe.include_layers, *recipe.layers, *recipe.exclude_layers)
    for key in ("include_layers", "layers", "exclude_layers"):
        for pattern in reading.keys.get(key, ()):
            word = pattern.removeprefix("*")
            fix = known_advice(word)
            if fix and pattern in in_force and pattern not in reading.layer_words and names.find(pattern) is None:
                raise RequestError(Problem("quantize", f"'{word}' is no layer of the model.", fix))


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


def _are_all_lacking(roles: list[str], names: Names) -> bool:
    """A pattern that matches nothing is not passed over, but refused like any other."""
    return bool(roles) and all(role in ROLE_WORDS and not names.find(role) for role in roles)


def _ordinary(layers: set[Layer]) -> set[str]:
    return {layer.name for layer in layers if layer.is_quantized_by_default}
