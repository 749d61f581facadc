"""The range of each layer's activations."""

import torch

from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.folder import read_folder
from hyperquant.quantize.calibration import Ranges


def test_an_idle_expert_gets_the_widest_range_of_the_same_layer_in_its_peers(model):
    layers = anatomy_of(read_folder(model("granitemoe"))).layers_in(0)
    first, second, idle, _ = [layer for layer in layers if layer.projection == "down"]
    gate = next(layer for layer in layers if layer.projection == "gate")
    seen = {first: torch.tensor([-1.0, 5.0]), second: torch.tensor([-3.0, 2.0]), gate: torch.tensor([-9.0, 9.0])}
    ranges = Ranges(seen, {})
    assert ranges.lend_to_idle_experts([first, second, idle, gate]) == [idle]
    assert ranges.inputs[idle].tolist() == [-3, 5]
