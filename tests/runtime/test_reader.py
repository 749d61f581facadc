"""Reading a checkpoint piece by piece."""

import pytest
import torch
from stand_in_device import stand_in_gpus

from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.folder import read_folder
from hyperquant.model.pieces import pieces_of
from hyperquant.runtime.devices import CPU
from hyperquant.runtime.reader import read_in_turn


@pytest.mark.parametrize("start", [0, 1, 2])
def test_reading_ahead_for_a_gpu_gives_the_same_pieces(start, model):
    source = read_folder(model("granitemoe"))
    pieces = [piece for block in range(start, 2) for piece in pieces_of(source, anatomy_of(source), block)]
    plain = list(read_in_turn(source, pieces, CPU, None))
    with stand_in_gpus():
        ahead = list(read_in_turn(source, pieces, torch.device("cuda:0"), None))
        assert all(value.is_cuda for values in ahead for value in values.values())
    assert len(ahead) == 2 - start
    torch.testing.assert_close(ahead, plain, rtol=0, atol=0)
