"""Guesses what a layer does from its name, where no family's file says."""

import re
from dataclasses import replace

from hyperquant.model.family import function_in, fused_with
from hyperquant.model.layer import LayerFunction, Projection, Role
from hyperquant.model.names import of_any_model, usual_parts


def guess_function(path: str) -> LayerFunction:
    """What the layer at this path inside a block probably does. It names no norm, since none is known."""
    usual = function_in(usual_parts(), path)
    if usual:
        return replace(usual, known_from="usual name")
    projection = guess_projection(path)
    fused = fused_with(projection, of_any_model("guesses")["fused"])
    reads_residual = projection not in ("output", "down")
    return LayerFunction(_guess_role(path), projection, fused=fused, known_from="guess", reads_residual=reads_residual)


def guess_projection(name: str) -> Projection:
    """What a layer computes within its part, from the last word of its name."""
    leaf = name.rpartition(".")[2]
    leaves_of: dict[Projection, list[str]] = of_any_model("guesses")["projections"]
    for projection, leaves in leaves_of.items():
        if leaf in leaves:
            return projection
    return "other"


def _guess_role(path: str) -> Role:
    patterns: dict[Role, str] = of_any_model("guesses")["roles"]
    for role, pattern in patterns.items():
        if re.search(pattern, f".{path}"):
            return role
    return "mlp"
