"""Runs batches through a model one block at a time, so that only that block needs its weights.

The largest activation is watched on the way, since one past FP16's range overflows on a GPU that has no BF16.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import Any
from weakref import ref

import torch
from torch.utils._pytree import tree_map, tree_map_only

from hyperquant.core.errors import Problem, RunError
from hyperquant.runtime.skeleton import Skeleton
from hyperquant.text.tokens import Sample

Call = tuple[tuple[Any, ...], dict[str, Any]]

# In this mapping, Gemma 4's blocks leave their keys and values for later blocks.
_SHARED = "shared_kv_states"
_ARGUMENTS_OF_EACH_SAMPLE = (_SHARED, "input_ids", "prev_topk_indices")


class _Reached(Exception):
    """Ends a forward pass early, and carries what it was run for."""


class Stream:
    """Holds each batch's output of the last block that was run.

    The model's own forward pass makes each block's masks and positions, with the blocks before it replaced
    by that stored output. So no architecture needs code of its own here.
    """

    def __init__(self, skeleton: Skeleton, batches: list[list[Sample]]) -> None:
        self.skeleton = skeleton
        self._batches = [torch.tensor(batch, device=skeleton.device) for batch in batches]
        self.outputs: list[Any] = [None] * len(batches)
        self.shared: list[dict[str, Any]] = [{} for _ in batches]
        """For each batch, what the blocks so far have left for later ones beside their output."""
        self.largest_output = 0.0
        """The greatest magnitude that the last block to run has given."""

    def calls(self, block: int) -> Iterator[Call]:
        """Yields the arguments that the model gives to this block, for each batch."""
        for batch, output, shared in zip(self._batches, self.outputs, self.shared, strict=True):
            yield self._call(batch, output, shared, block)

    def hidden_states(self, block: int) -> list[torch.Tensor]:
        """This block's input, for each batch."""
        return [args[0] if args else kwargs["hidden_states"] for args, kwargs in self.calls(block)]

    def call_for_one_sample(self, block: int) -> Call:
        """The block's arguments for the first sample alone."""
        state = (self._batches[0], self.outputs[0], self.shared[0])
        batch, output, shared = tree_map_only(torch.Tensor, lambda tensor: tensor[:1], state)
        return self._call(batch, output, shared, block)

    def call_for_all_samples(self, block: int) -> Call:
        """The block's arguments for all batches as one."""
        batch, output, shared = tree_map(joined, *zip(self._batches, self.outputs, self.shared, strict=True))
        return self._call(batch, output, shared, block)

    def samples_share_arguments(self, block: int) -> bool:
        """Whether all that the block is given beside its input, such as masks, is the same for every sample."""
        _, kwargs = self.call_for_one_sample(block)
        # Sparse attention's mask holds counts of tokens, and must have a row for each sample.
        if getattr(kwargs.get("attention_mask"), "dtype", None) in (torch.int32, torch.int64):
            return False
        return all(kwargs.get(name) is None for name in _ARGUMENTS_OF_EACH_SAMPLE)

    def advance(self, block: int) -> None:
        """Runs the block, which must be loaded, and keeps its outputs. Raises RunError if they are not finite."""
        peak = ActivationPeak()
        for number, (args, kwargs) in enumerate(self.calls(block)):
            self.outputs[number] = self.skeleton.blocks[block](*args, **kwargs)
            peak.see(self.outputs[number])
        self.largest_output = peak.value
        if math.isfinite(self.largest_output):
            return
        if self.skeleton.dtype == torch.float16:
            message = "Its activations overflow FP16, the type of this model, which ends at 65,504."
            raise RunError(Problem(f"block {block}", message, "Save the source in BF16, and give that as model=."))
        fix = "Check that the source answers in transformers. If it does, exclude this block."
        raise RunError(Problem(f"block {block}", "Its activations are NaN or infinite.", fix))

    def try_block(self, block: int) -> None:
        """Runs the block as `advance` does, and stays before it."""
        before = list(self.outputs)
        self.advance(block)
        self.outputs = before

    def run_hooks(self, block: int) -> None:
        """Runs the block for its hooks' sake, and stays before it."""
        for args, kwargs in self.calls(block):
            self.skeleton.blocks[block](*args, **kwargs)

    def outputs_of(self, module: Any, block: int) -> Iterator[torch.Tensor]:
        """Yields each batch's output of a module inside the block, which is run no further than that."""

        def stop(_module: Any, _args: Any, output: torch.Tensor) -> None:
            raise _Reached(output)

        for args, kwargs in self.calls(block):
            try:
                with module.register_forward_hook(stop):
                    self.skeleton.blocks[block](*args, **kwargs)
            except _Reached as reached:
                yield reached.args[0]

    def logits(self) -> Iterator[torch.Tensor]:
        """Yields each batch's logits, once every block has been run."""
        for batch, output in zip(self._batches, self.outputs, strict=True):
            yield self._replay(batch, output, until=None).logits

    def logits_at(self, number: int, positions: slice, hidden: torch.Tensor, output: Any) -> torch.Tensor:
        """One batch's logits at these positions, given the last block's `output` and its `hidden` states there."""
        output = (hidden, *output[1:]) if isinstance(output, tuple) else hidden
        logits: torch.Tensor = self._replay(self._batches[number][:, positions], output, until=None).logits
        return logits

    def _call(self, batch: torch.Tensor, output: Any, shared: dict[str, Any], block: int) -> Call:
        try:
            self._replay(batch, output, until=block)
        except _Reached as reached:
            args, kwargs = reached.args[0]
            if _SHARED in kwargs:
                kwargs[_SHARED] = shared
            return args, kwargs
        raise RuntimeError(f"The model's forward pass does not reach its block {block}")

    def _replay(self, batch: torch.Tensor, output: Any, until: int | None) -> Any:
        def stored_output(*_args: Any, **_kwargs: Any) -> Any:
            return output

        def stop(*args: Any, **kwargs: Any) -> None:
            raise _Reached((args, kwargs))

        for index, block in enumerate(self.skeleton.blocks):
            vars(block)["forward"] = stop if index == until else stored_output
        try:
            return self.skeleton.model(batch, use_cache=False)
        finally:
            for block in self.skeleton.blocks:
                del vars(block)["forward"]


def hidden_of(output: Any) -> Any:
    """The residual stream in a block's output, which some blocks return with other things."""
    if isinstance(output, tuple):
        return output[0]
    return output


def joined(*pieces: Any) -> Any:
    """One leaf of several batches' values, as that of a single batch. What is no tensor is the same in all."""
    if isinstance(pieces[0], torch.Tensor):
        return torch.cat(pieces)
    return pieces[0]


def each_sample(values: list[Any], sizes: Iterable[int]) -> Iterator[Any]:
    """Given the values of batches of so many samples each, yields those of each sample, as a batch of one."""
    for value, size in zip(values, sizes, strict=True):
        for row in range(size):
            yield tree_map_only(torch.Tensor, itemgetter(slice(row, row + 1)), value)


class OncePerInput:
    """Calls a function once on a tensor, however many layers read it. The result is kept as long as the tensor is."""

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._function = function
        self._last: tuple[ref[torch.Tensor], torch.Tensor] | None = None

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        if self._last is None or self._last[0]() is not values:
            self._last = (ref(values, self._forget), self._function(values))
        return self._last[1]

    def _forget(self, _values: object) -> None:
        self._last = None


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
        output = hidden_of(output)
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
