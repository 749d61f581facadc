"""Stored codes, read back as numbers."""

import pytest
import torch
from helpers import dequantized

from hyperquant.config import catalog


@pytest.mark.parametrize("nans", [False, True])
def test_every_fp8_code_is_decoded_as_torch_does(nans):
    codes = torch.tensor([[code for code in range(256) if nans or code & 127 != 127]], dtype=torch.uint8)
    stored = {"weight": codes.view(torch.float8_e4m3fn), "weight_scale": torch.tensor(0.3)}
    expected = stored["weight"].float() * stored["weight_scale"]
    torch.testing.assert_close(dequantized(catalog.schemes()["fp8"], stored), expected, rtol=0, atol=0, equal_nan=True)
