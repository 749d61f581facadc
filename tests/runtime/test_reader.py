"""Reading a checkpoint block by block."""

import pytest
import torch

from hyperquant.model.anatomy import anatomy_of
from hyperquant.model.folder import read_folder
from hyperquant.runtime.reader import read_blocks


@pytest.mark.parametrize("start", [0, 1, 2])
def test_reading_ahead_gives_the_same_blocks(start, model):
    source = read_folder(model("granitemoe"))
    plain, ahead = (list(read_blocks(source, anatomy_of(source), start, ahead)) for ahead in (False, True))
    assert len(ahead) == 2 - start
    torch.testing.assert_close(ahead, plain, rtol=0, atol=0)
