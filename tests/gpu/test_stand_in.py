"""The stand-in keeps CUDA's rules: it refuses what CUDA refuses, and no more."""

import copy
from io import BytesIO

import pytest
import torch
from stand_in_device import stand_in_gpus
from torch import nn


def reloaded(tensor, device=None):
    buffer = BytesIO()
    torch.save(tensor, buffer)
    return torch.load(BytesIO(buffer.getvalue()), device)


def gradient_of(tensor):
    leaf = tensor.detach().requires_grad_()
    leaf.register_hook(lambda gradient: gradient * tensor)
    return torch.autograd.grad(leaf.sum(), leaf)[0]


MISTAKES = {
    "sum": lambda gpu, cpu: gpu + cpu,
    "product": lambda gpu, cpu: cpu @ gpu,
    "view": lambda gpu, cpu: gpu.T[0] * cpu[0],
    "join": lambda gpu, cpu: torch.cat([gpu, cpu]),
    "stack of numbers": lambda gpu, cpu: torch.stack([gpu.sum(), cpu.sum()]),
    "into a number": lambda gpu, cpu: cpu.sum().add_(gpu.sum()),
    "a GPU's number": lambda gpu, cpu: cpu * gpu.sum(),
    "out": lambda gpu, cpu: torch.mul(gpu, gpu, out=cpu),
    "equal": lambda gpu, cpu: torch.equal(gpu, cpu),
    "table": lambda gpu, cpu: cpu[gpu.long()],
    "index_select": lambda gpu, cpu: gpu.index_select(0, cpu[0].long()),
    "layer": lambda gpu, cpu: nn.Linear(2, 2)(gpu),
    "another GPU": lambda gpu, cpu: gpu + cpu.to("cuda:1"),
    "no such GPU": lambda gpu, cpu: cpu.to("cuda:2"),
    "generator": lambda gpu, cpu: torch.rand(2, device=gpu.device, generator=torch.Generator()),
    "numpy": lambda gpu, cpu: gpu.numpy(),
}
ALLOWED = {
    "number": (lambda gpu, cpu: cpu.sum() * gpu, "cuda:0"),
    "index": (lambda gpu, cpu: gpu[cpu.long()], "cuda:0"),
    "copy in": (lambda gpu, cpu: gpu.copy_(cpu), "cuda:0"),
    "copy out": (lambda gpu, cpu: cpu.copy_(gpu), "cpu"),
    "like": (lambda gpu, cpu: torch.zeros_like(gpu), "cuda:0"),
    "new": (lambda gpu, cpu: gpu.new_tensor([1]), "cuda:0"),
    "another type": (lambda gpu, cpu: gpu.to(torch.float16), "cuda:0"),
    "to a tensor's": (lambda gpu, cpu: cpu.to(gpu), "cuda:0"),
    "by number": (lambda gpu, cpu: gpu.to(1), "cuda:1"),
    "back": (lambda gpu, cpu: gpu.cpu(), "cpu"),
    "layer": (lambda gpu, cpu: copy.deepcopy(nn.Linear(2, 2).to("cuda"))(gpu), "cuda:0"),
    "gradient": (lambda gpu, cpu: gradient_of(gpu), "cuda:0"),
    "saved": (lambda gpu, cpu: reloaded(gpu), "cuda:0"),
    "loaded onto the CPU": (lambda gpu, cpu: reloaded(gpu, "cpu"), "cpu"),
    "loaded onto a GPU": (lambda gpu, cpu: reloaded(cpu, torch.device("cuda:1")), "cuda:1"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_it_fails_as_cuda_does(name):
    with stand_in_gpus(2), pytest.raises((RuntimeError, TypeError), match=r"(?i)cuda"):
        MISTAKES[name](torch.ones(2, 2, device="cuda"), torch.ones(2, 2))


@pytest.mark.parametrize("name", ALLOWED)
def test_it_allows_what_cuda_allows(name):
    operation, device = ALLOWED[name]
    with stand_in_gpus(2):
        assert str(operation(torch.ones(2, 2, device="cuda"), torch.ones(2, 2)).device) == device


def test_a_move_is_a_copy_and_reading_back_is_a_wait():
    on_cpu = torch.ones(2)
    with stand_in_gpus() as gpus:
        on_gpu = on_cpu.to("cuda").add_(1)
        assert (on_cpu.is_cpu, on_gpu.is_cuda, gpus.waits) == (True, True, 0)
        assert (on_cpu.tolist(), on_gpu.tolist(), float(on_gpu[0]), gpus.waits) == ([1, 1], [2, 2], 2, 2)
