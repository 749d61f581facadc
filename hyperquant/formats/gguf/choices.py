"""What a search may choose in GGUF: one of llama.cpp's mixtures, for the whole file."""

from dataclasses import replace

from hyperquant.core.conf import read_conf
from hyperquant.formats.gguf.layout import GgufLayout, bits_of
from hyperquant.planning.choices import Choices, Decision, Option
from hyperquant.planning.plan import Plan
from hyperquant.planning.selection import UNDECIDED, Names


def file_type_choices(plan: Plan, names: Names) -> Choices:
    """One decision, with an option for each file type that suits the model."""
    assert plan.recipe.goal is not None
    options = []
    for file_type in plan.recipe.goal.schemes or read_conf("gguf")["searched"]:
        schemes = dict(plan.selection.schemes)
        for layer, scheme in schemes.items():
            if scheme == UNDECIDED:
                schemes[layer] = file_type
        layout = GgufLayout(plan.source, plan.anatomy, replace(plan.selection, schemes=schemes), file_type)
        if not any(layout.problems()):
            in_blocks = {}
            for layer, kind in layout.types.items():
                if layer.block is not None and layer.can_be_quantized:
                    in_blocks[layer] = kind
            options.append(Option(file_type, layout.bytes, in_blocks))

    layers = tuple(layer for layer in plan.selection.schemes if layer.block is not None)
    bits = {kind: bits_of(kind) for kind in read_conf("gguf")["tensor_types"]}
    return Choices(plan.request, names, (Decision(layers, tuple(options)),), other_bytes=0, bits=bits)
