"""bitsandbytes' NF4, as transformers saves and loads it."""

import math

from hyperquant.formats import shard_sizes
from hyperquant.formats.base import Format
from hyperquant.model.checkpoint import Tensor
from hyperquant.model.layer import Layer
from hyperquant.planning.plan import Plan


class Nf4(Format):
    def export_bytes(self, plan: Plan) -> int:
        return shard_sizes.export_bytes(plan, _stored_as)


def _stored_as(layer: Layer, _scheme: str, _dtype: str) -> dict[str, Tensor]:
    """Blocks of 64 have a scale of one byte, and 256 of those share another. Each layer has both code books."""
    blocks = math.ceil(layer.elements / 64)
    sizes = {
        "weight": layer.elements // 2,
        "weight.absmax": blocks,
        "weight.nested_absmax": 4 * math.ceil(blocks / 256),
        "weight.quant_map": 64,
        "weight.nested_quant_map": 1024,
        "weight.quant_state.bitsandbytes__nf4": 170,
    }
    return {suffix: Tensor("U8", (size,)) for suffix, size in sizes.items()}


FORMAT = Nf4()
