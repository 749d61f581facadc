"""Runs inside SGLang's venv: lets SGLang build its models as it does for a GPU, on a machine that has none."""

import sys
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch._dynamo
import transformers.modeling_utils  # noqa: F401  These two must see the machine as it is.
from stand_in_packages import stand_in_for
from torch.overrides import TorchFunctionMode

KERNELS = [
    "aiter",
    "cuda",
    "cutlass",
    "deep_gemm",
    "flashinfer",
    "quack",
    "sgl_kernel",
    "tilelang",
    "triton",
    "tvm_ffi",
]
MEDIA = ["torchvision", "torchaudio"]
"""They do not import beside torch's CPU build, and no model is shown a picture or played a sound."""
GPUS = {
    "mi355x": {"hip": "7.2.0", "major": 9, "minor": 5, "gcnArchName": "gfx950"},
    "h100": {"cuda": "13.0", "major": 9, "minor": 0},
}


def pretend_to_have(gpu):
    """Has torch describe this GPU, and stands in for the packages of kernels. Call it before importing SGLang."""
    facts = GPUS[gpu]
    memory = 180 << 30
    properties = SimpleNamespace(name=gpu, total_memory=memory, multi_processor_count=128, is_integrated=False, **facts)
    torch.version.cuda = facts.get("cuda")
    torch.version.hip = facts.get("hip")
    answers = {
        "is_available": True,
        "is_initialized": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": gpu,
        "get_device_capability": (facts["major"], facts["minor"]),
        "get_device_properties": properties,
        "mem_get_info": (memory, memory),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    for name in ("Stream", "Event"):
        setattr(torch.cuda, name, type(name, (), {"__init__": lambda *_, **__: None}))
    for name in ("set_device", "current_stream", "synchronize", "empty_cache"):
        setattr(torch.cuda, name, MagicMock(name=name))
    torch.compile = lambda function=None, **_: function or (lambda function: function)
    stand_in_for(KERNELS + MEDIA, "99.0.0")
    # SGLang reads these two as it is imported.
    target = import_module("triton").runtime.driver.active.get_current_target()
    target.backend = "hip" if torch.version.hip else "cuda"
    import_module("aiter.ops.triton.utils.types").e4m3_dtype = torch.float8_e4m3fn
    import_module("aiter.ops.triton.quant").dynamic_mxfp4_quant = _blank_mxfp4
    # Or it would ask the GPU's own tools.
    import_module("sglang.srt.utils.device").get_amdgpu_memory_capacity = lambda: memory >> 20
    import_module("sglang.srt.utils.device").get_nvgpu_memory_capacity = lambda: memory >> 20


def _blank_mxfp4(matrix):
    """SGLang rounds a copy of latent attention's kv_b again as it loads it. Only the result's shape matters here."""
    rows, columns = matrix.shape
    return torch.zeros(rows, columns // 2, dtype=torch.uint8), torch.zeros(rows, columns // 32, dtype=torch.uint8)


class OnTheCpu(TorchFunctionMode):
    """Makes on the CPU each tensor that is asked for on the GPU, and passes over SGLang's own kernels."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if getattr(function, "_qualified_op_name", "").startswith("sglang::"):
            return None
        if function is torch.Tensor.cuda:
            return args[0]
        if kwargs.get("device") is not None and str(kwargs["device"]) != "meta":
            kwargs["device"] = "cpu"
        if function is torch.Tensor.to:
            args = ["cpu" if isinstance(arg, str | torch.device | int) else arg for arg in args[:2]] + list(args[2:])
        return function(*args, **kwargs)


def do_without_threads():
    """SGLang hands tensors to a pool of threads, where torch's modes would not see them."""

    def run_now(_pool, function, *args, **kwargs):
        future = Future()
        future.set_result(function(*args, **kwargs))
        return future

    ThreadPoolExecutor.submit = run_now


def refuse_the_network():
    """Loading a folder needs no socket of Python's, so any use of one is an error."""

    def refuse(event, arguments):
        if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
            raise RuntimeError(f"SGLang tried to use the network: {event} {arguments}")

    sys.addaudithook(refuse)
