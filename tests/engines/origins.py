"""Runs inside an engine's venv: finds out which of a checkpoint's tensors its loader puts into each parameter."""

from collections import defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Origins(TorchDispatchMode):
    """Follows the checkpoint's tensors through a loader, by the memory that each step writes."""

    def __init__(self):
        super().__init__()
        self._names = defaultdict(set)
        self._kept = []  # So that no address is used twice.
        self._in_a_number = set()

    def follow(self, weights):
        for name, tensor in weights:
            copy = tensor.clone()
            self._kept.append(copy)
            self.of(copy).add(name)
            yield name, copy

    def of(self, tensor):
        if tensor.untyped_storage().nbytes() == 0:
            return set()
        return self._names[tensor.untyped_storage().data_ptr()]

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        names = set()
        for tensor in filter(torch.is_tensor, tree_leaves((args, kwargs))):
            names |= self.of(tensor)
        # A scale may pass through Python, as in `parameter.fill_(scale.item())`.
        if function is torch.ops.aten._local_scalar_dense.default:
            self._in_a_number = names
        elif function is torch.ops.aten.fill_.Scalar:
            names |= self._in_a_number
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self._kept.append(tensor)
            self.of(tensor).update(names)
        return result


def modules_after(load, model, weights, title):
    """Calls `load(weights)`. For each module with parameters, it gives the config's entry and the tensors in each."""
    with Origins() as origins, torch.no_grad():
        load(origins.follow(weights))

    modules = {}
    for name, module in model.named_modules(prefix=title):
        parameters = {}
        for leaf, parameter in module.named_parameters(recurse=False):
            if parameter.numel():
                parameters[leaf] = sorted(origins.of(parameter))
        for leaf, buffer in module.named_buffers(recurse=False):
            if origins.of(buffer):
                parameters[leaf] = sorted(origins.of(buffer))
        if parameters:
            modules[name] = {"entry": getattr(module, "chosen_entry", None), "parameters": parameters}
    return modules
