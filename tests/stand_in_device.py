"""Stand-in GPUs: tensors that are computed on the CPU, claim to be on cuda:N, and keep CUDA's rules about devices.

    with stand_in_gpus() as gpus:
        hyperquant.run(...)

A tensor's device is a mark on its storage, so views and parameters keep it. The stand-in shows where tensors are, and
how often a GPU would be waited for. It shows nothing of a GPU's kernels, arithmetic or memory, or of NCCL.
"""

import os
import runpy
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import distributed
from torch.nn import functional
from torch.overrides import TorchFunctionMode

NAME = "Stand-in GPU"
CPU = torch.device("cpu")
_MEMORY = 8 << 30

# Of their tensors, only the first says where the result is.
_FOLLOW_THE_FIRST = {"copy_", "view_as", "expand_as", "reshape_as", "new_tensor", "__deepcopy__"}
_IGNORE_DEVICES = {"__set__", "_has_compatible_shallow_copy_type", "_parse_to", "__reduce_ex__", "is_same_size"}
# Most operations take a CPU tensor of no dimensions as a number. These do not.
_TAKE_NO_NUMBERS = {"stack", "equal", "addcdiv", "addcmul", "clamp", "clamp_"}
_WAIT = {"item", "tolist", "equal", "nonzero", "__bool__", "__float__", "__int__", "__index__"}
_EXCHANGES = {"all_reduce", "broadcast"}


class StandIn(TorchFunctionMode):
    """Sees every call of torch that this thread makes."""

    def __init__(self, count):
        super().__init__()
        self.count = count
        self.current = 0
        self.capturing = None
        self.waits = 0
        """How often a value was read back from a GPU."""
        self.calls = Counter()
        """By name, the operations that ran on a GPU."""
        self.bytes_taken = 0
        """All that was ever put on a GPU, which stands in for the peak."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return _attribute(function, args[0])
        if function is torch.device:
            return _as_device(*args, **kwargs)
        if name in _IGNORE_DEVICES:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, args[0], args[1:], kwargs)
        if name == "register_hook":
            return function(args[0], self._on_device_of(args[0], args[1]))
        if _quarks_source_of(function):
            with self:
                return _quarks_source_of(function)(*args, **kwargs)
        if name == "linear":
            # A job may have put a quicker one there, and must get the same bytes as on the CPU.
            function = functional.linear
        if name == "mm" and "out_dtype" in kwargs and _device_of(args[0]) != CPU:
            function = _product_in_a_wider_type
        if name == "histc" and _device_of(args[0]) != CPU:
            function = _histogram_of_any_type
        if getattr(function, "_qualified_op_name", "") == "quark::fake_quantize_per_tensor_affine":
            # That kernel exists only for GPUs. This is what Quark calls on a CPU, with no rounding mode.
            function, args = torch.ops.torch_guard.fake_quantize_per_tensor_affine_guard, args[:5]

        device = _device_of_operands(name, args, kwargs)
        if kwargs.get("device") is not None:
            return self._create(function, args, kwargs)
        if device == CPU:
            return function(*args, **kwargs)
        _require_possible_on_a_gpu(name, device, kwargs)
        if self.capturing and name in _WAIT:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.calls[name] += 1
        self.waits += name in _WAIT
        result = function(*args, **kwargs)
        if self.capturing:
            self.capturing.steps.append((function, args, kwargs, result))
        for tensor in _tensors_in([result]):
            self.place(tensor.untyped_storage(), device)
        return result

    def place(self, storage, device):
        """Marks a storage as this GPU's, and returns it."""
        if not hasattr(storage, "stand_in_device"):
            storage.stand_in_device = device
            self.bytes_taken += storage.nbytes()
        return storage

    def resolved(self, device):
        """The device that a name or a number means. A bare "cuda" is the current GPU."""
        device = _as_device(device)
        if device.type != "cuda":
            return device
        if device.index is None:
            return torch.device("cuda", self.current)
        if device.index >= self.count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return device

    def _create(self, function, args, kwargs):
        device = self.resolved(kwargs["device"])
        if device.type == "cuda":
            _require_possible_on_a_gpu("", device, kwargs)
            kwargs["device"] = CPU
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and device.type != "meta":
            return self._copy_to(device, result)
        return result

    def _move(self, name, tensor, args, kwargs):
        if name in ("cpu", "cuda"):
            return self._copy_to(self.resolved(args[0] if args else name), tensor)
        device = _device_of(tensor)
        rest = []
        for value in (kwargs.pop("device", None), *args):
            if isinstance(value, torch.Tensor):
                device = _device_of(value)
                kwargs["dtype"] = value.dtype
            elif type(value) in (torch.device, str, int):
                device = self.resolved(value)
            elif isinstance(value, torch.dtype):
                kwargs["dtype"] = value
            elif value is not None:
                rest.append(value)
        kwargs.update(zip(("non_blocking", "copy"), rest, strict=False))
        if device.type == "meta":
            return tensor.to(device, **kwargs)
        converted = tensor.to(CPU, **kwargs)
        # Such a copy is waited for by `synchronize`, once for all.
        self.waits -= bool(kwargs.get("non_blocking")) and device == CPU and _device_of(tensor) != CPU
        if _device_of(tensor) != CPU:
            self.place(converted.untyped_storage(), _device_of(tensor))
        return self._copy_to(device, converted)

    def _copy_to(self, device, tensor):
        if _device_of(tensor) == device:
            return tensor
        copy = tensor.to(CPU, copy=True)
        if device == CPU:
            self.waits += 1
        else:
            self.place(copy.untyped_storage(), device)
        return copy

    def _on_device_of(self, tensor, hook):
        """Gradients are made out of the stand-in's sight."""
        device = _device_of(tensor)

        def hook_on_device(gradient):
            gradient = self._copy_to(device, gradient)
            with self:
                return hook(gradient)

        return hook_on_device


def _quarks_source_of(operator):
    """Quark's chief operators are written in Python, where the stand-in can follow them."""
    library, _, name = getattr(operator, "_qualified_op_name", "").partition("::")
    if library != "quark":
        return None
    return getattr(sys.modules["quark.torch.kernel.hw_emulation.hw_emulation_interface"], f"{name}_impl", None)


def _product_in_a_wider_type(left, right, out_dtype):
    """Only a GPU has it."""
    return left.to(out_dtype) @ right.to(out_dtype)


class _Graph:
    """Does the captured operations again, on the very same memory, as one launch."""

    def __init__(self, gpus):
        self.gpus = gpus
        self.steps = []

    @contextmanager
    def capture(self, *_pool_and_stream, **_options):
        self.gpus.capturing = self
        try:
            yield
        finally:
            self.gpus.capturing = None

    def replay(self):
        self.gpus.calls["replay"] += 1
        with torch._C.DisableTorchFunction():
            for function, args, kwargs, results in self.steps:
                again = function(*args, **kwargs)
                for old, new in zip(_tensors_in([results]), _tensors_in([again]), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def _histogram_of_any_type(values, **options):
    """Only CUDA's takes integers."""
    return torch.histc(values.double(), **options).to(values.dtype)


def _as_device(*args, **kwargs):
    if args and isinstance(args[0], int):
        return torch.device("cuda", args[0])
    return torch.device(*args, **kwargs)


def _device_of(tensor):
    return getattr(tensor.untyped_storage(), "stand_in_device", tensor.device)


def _attribute(getter, tensor):
    name = getattr(getter.__self__, "__name__", "")
    if name == "device":
        return _device_of(tensor)
    if name in ("is_cpu", "is_cuda"):
        return name == f"is_{_device_of(tensor).type}"
    return getter(tensor)


def _tensors_in(values):
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += _tensors_in(value)
    return tensors


def _device_of_operands(name, args, kwargs):
    """Where CUDA would run the operation, with CPU for anywhere but a GPU. Raises where CUDA would."""
    if name in ("tensor", "as_tensor") and not (args and isinstance(args[0], torch.Tensor)):
        return CPU
    tensors = _tensors_in([*args, *kwargs.values()])
    if name in _FOLLOW_THE_FIRST:
        tensors = tensors[:1]
    elif name in ("__getitem__", "__setitem__"):
        tensors = _operands_of_indexing(*args)
    devices = [_device_of(tensor) for tensor in tensors]
    gpus = [device for device in devices if device.type == "cuda"]
    if not gpus:
        return CPU

    written = kwargs.get("out")
    if (name.endswith("_") and not name.endswith("__")) or name in ("__iand__", "__ior__", "__getitem__"):
        written = tensors[0]
    for tensor, device in zip(tensors, devices, strict=True):
        is_a_number = device == CPU and tensor.dim() == 0 and tensor is not written and name not in _TAKE_NO_NUMBERS
        if device != gpus[0] and not is_a_number:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} found {gpus[0]} and {device}!"
            )
    return gpus[0]


def _operands_of_indexing(tensor, index, value=None):
    """An index may be on the CPU, and assigning to a slice is a copy, which may cross devices."""
    indices = [each for each in _tensors_in([index]) if each.dim() > 0]
    operands = [tensor, *(each for each in indices if _device_of(each) != CPU)]
    if indices and isinstance(value, torch.Tensor):
        operands.append(value)
    return operands


def _require_possible_on_a_gpu(name, device, kwargs):
    if name in ("numpy", "__array__"):
        raise TypeError(f"can't convert {device} device type tensor to numpy. Use Tensor.cpu() first.")
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if name in _EXCHANGES and kwargs.get("group") is None:
        raise RuntimeError(f"{name} would send a tensor on {device} through main memory")


@contextmanager
def stand_in_gpus(count=1):
    """While it lasts, torch sees this many GPUs, in this thread and in a job's workers. Yields the StandIn."""
    gpus = StandIn(count)

    def exchange_device(index):
        previous, gpus.current = gpus.current, index
        return previous

    def wait(_device=None):
        gpus.waits += 1

    def reset_peak(_device=None):
        gpus.bytes_taken = 0

    # `is_available` stays as it is, since libraries remember its answer.
    answers = {
        "device_count": lambda: count,
        "current_device": lambda: gpus.current,
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        "synchronize": wait,
        "set_device": lambda _device: None,
        "CUDAGraph": lambda: _Graph(gpus),
        "graph": _Graph.capture,
        "graph_pool_handle": object,
        "Stream": lambda device: device,
        "stream": nullcontext,
        "get_device_name": lambda *_: NAME,
        "get_device_properties": lambda *_: SimpleNamespace(
            name=NAME, major=9, minor=0, total_memory=_MEMORY, memory_clock_rate=2_619_000, memory_bus_width=5120
        ),
        "get_device_capability": lambda *_: (9, 0),
        "is_current_stream_capturing": lambda: False,
        "mem_get_info": lambda *_: (_MEMORY, _MEMORY),
        "memory_reserved": lambda *_: 0,
        "memory_allocated": lambda *_: 0,
        "max_memory_allocated": lambda *_: gpus.bytes_taken,
        "reset_peak_memory_stats": reset_peak,
    }
    with ExitStack() as patches:
        patches.enter_context(patch.multiple(torch.cuda, **answers))
        patches.enter_context(patch.object(torch.Tensor, "pin_memory", torch.Tensor.clone))
        # transformers would move the weights in threads of its own.
        patches.enter_context(patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
        patches.enter_context(_saving_and_loading(gpus))
        patches.enter_context(_gloo_for_nccl())
        patches.enter_context(_in_workers_too(count))
        yield patches.enter_context(gpus)


def _saving_and_loading(gpus):
    def location_of(storage):
        if hasattr(storage, "stand_in_device"):
            return str(storage.stand_in_device)
        return None

    def restore(storage, location):
        if location.startswith("cuda"):
            return gpus.place(storage, gpus.resolved(location))
        return None

    registry = [(0, location_of, restore), *torch.serialization._package_registry]
    return patch.object(torch.serialization, "_package_registry", registry)


def _gloo_for_nccl():
    new_group = distributed.new_group

    def new_gloo_group(**options):
        return new_group(**options | {"backend": "gloo"})

    return patch.object(distributed, "new_group", new_gloo_group)


def _in_workers_too(count):
    class Popen(subprocess.Popen):
        def __init__(self, words, *args, **options):
            if "hyperquant.jobs.worker" in words:
                words = [sys.executable, __file__, str(count), *words[words.index("-m") + 1 :]]
            super().__init__(words, *args, **options)

    return patch.object(subprocess, "Popen", Popen)


if __name__ == "__main__":
    # stand_in_device.py COUNT MODULE WORDS... runs a module as `python -m` does.
    from hyperquant.core import process

    process.is_ours = True
    import hyperquant.quantize.quark_adapter  # noqa: F401 (Quark chooses its kernels by the GPUs that it sees)

    _, gpu_count, *sys.argv = sys.argv
    with stand_in_gpus(int(gpu_count)):
        runpy.run_module(sys.argv[0], run_name="__main__")
