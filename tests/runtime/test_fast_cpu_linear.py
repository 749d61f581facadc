"""The FP32 product that stands in for BF16 on CPUs without it."""

import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import hyperquant
from hyperquant.runtime import cpu_products
from hyperquant.runtime.cpu_products import fast_cpu_linear


@pytest.mark.parametrize("rows", [(1, 1), (1, 5), (1, 200), (5,), (200,)])
def test_the_fast_cpu_product_is_the_rounded_exact_one(rows):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(*shape).bfloat16() for shape in ((*rows, 512), (3000, 512), (3000,)))
    with fast_cpu_linear():
        product = torch.nn.functional.linear(x, weight, bias)
    exact = torch.nn.functional.linear(x.double(), weight.double(), bias.double())
    torch.testing.assert_close(product.double(), exact, rtol=2**-7, atol=0.07)


@pytest.mark.parametrize("rows", [5, 70])
def test_its_gradient_is_right_and_keeps_no_copy_of_the_weight(rows, monkeypatch):
    monkeypatch.setattr(cpu_products, "_has_bf16_instructions", lambda: False)
    torch.manual_seed(0)
    x, weight, after = (torch.randn(*shape).bfloat16() for shape in ((1, rows, 512), (3000, 512), (1, rows, 3000)))
    saved = []
    with fast_cpu_linear(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: weight):
        product = torch.nn.functional.linear(x.requires_grad_(), weight)
    assert [tensor.data_ptr() for tensor in saved] == [weight.data_ptr()]
    [before] = torch.autograd.grad(product.add_(1), x, after)
    torch.testing.assert_close(before.double(), after.double() @ weight.double(), rtol=2**-7, atol=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's list of CPU features")
def test_the_fast_cpu_product_is_taken_where_the_cpu_has_no_bf16():
    features = set(Path("/proc/cpuinfo").read_text().split())
    if features & {"avx512_bf16", "avx_ne_convert", "bf16"}:
        pytest.skip("this CPU has BF16 instructions")
    native = torch.nn.functional.linear
    with fast_cpu_linear():
        assert torch.nn.functional.linear is not native
    assert torch.nn.functional.linear is native


class NarrowProducts(TorchDispatchMode):
    """Collects the operations on matrices of 16-bit values that such a CPU is slow at."""

    SLOW = ("mm", "addmm", "bmm", "_scaled_dot_product_flash_attention_for_cpu_backward")

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if name in self.SLOW and args[1].element_size() == 2 and len(args[0].flatten(0, -2)) > 2:
            self.found.add(name)
        return function(*args, **(kwargs or {}))


@pytest.mark.slow
def test_a_job_with_gradients_makes_no_slow_product_on_a_cpu_without_bf16(model, text, monkeypatch):
    monkeypatch.setattr(cpu_products, "_has_bf16_instructions", lambda: False)
    source = model()
    with NarrowProducts() as products:
        result = hyperquant.run("mxfp4_tuned", "mi355x", model=source, overrides=text)
    assert "Measuring gradients" in result.seconds
    assert products.found == set()
