"""The largest activation that a job has seen. One past FP16's range overflows on a GPU that has no BF16."""

from typing import Any

import torch


class ActivationPeak:
    """Keeps the greatest magnitude in all the tensors that it is shown, and waits for no GPU until it is read."""

    def __init__(self) -> None:
        self._known = 0.0
        self._on_device: torch.Tensor | None = None

    @property
    def value(self) -> float:
        if self._on_device is None:
            return self._known
        # In this order, a NaN is kept.
        return max(float(self._on_device), self._known)

    def note(self, magnitude: float) -> None:
        """Takes a magnitude that was measured elsewhere."""
        self._known = max(self._known, magnitude)

    def see(self, output: Any) -> None:
        """Takes a tensor, or a tuple that starts with one, as a module's arguments and outputs do."""
        if isinstance(output, tuple):
            output = output[0]
        if output is None or output.numel() == 0:
            return
        least, greatest = output.aminmax()
        magnitude = torch.maximum(-least, greatest).float()
        if self._on_device is not None:
            magnitude = torch.maximum(magnitude, self._on_device)
        self._on_device = magnitude

    def see_input(self, _module: Any, args: tuple[Any, ...]) -> None:
        """A forward pre-hook."""
        self.see(args)
