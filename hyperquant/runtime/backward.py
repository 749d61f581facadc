"""Carries gradients back through a model, one block at a time.

Their outer product is, on average, the model's Fisher information. Near the source, the KL divergence is half the
squared error weighted by it, so these gradients say which errors matter. They need no labels.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch

from hyperquant.runtime.devices import from_bytes, to_bytes
from hyperquant.runtime.stream import Call, Stream, hidden_of

TOKENS_IN_A_BATCH = 1024
"""A batch's logits and their gradient are the largest tensors here."""


def there_and_back(
    stream: Stream, load: Callable[[int], None], scratch: Path, step: Callable[[], None], blocks: int | None = None
) -> Iterator[int]:
    """Runs the stream through the first `blocks` or all of them, and returns their numbers from the last to the first.

    When a number is taken, the stream stands before that block again and the block is loaded, until the next is taken.
    The blocks' inputs wait in `scratch`, in a file with no name, of which even a killed job leaves nothing.
    """
    skeleton = stream.skeleton
    inputs = TemporaryFile(dir=scratch)  # noqa: SIM115 (the way back closes it)
    places = []
    for index in range(len(skeleton.anatomy.blocks))[:blocks]:
        places.append((inputs.tell(), inputs.write(to_bytes(stream.outputs))))
        load(index)
        stream.advance(index)
        skeleton.drop_block(index)
        step()

    def back() -> Iterator[int]:
        with inputs:
            for index, (start, size) in reversed(list(enumerate(places))):
                inputs.seek(start)
                stream.outputs = from_bytes(inputs.read(size), skeleton.device)
                # The file shrinks as the way back goes on, so that its caller can use the disk.
                inputs.truncate(start)
                load(index)
                yield index
                skeleton.drop_block(index)
                step()

    return back()


def gradients_at_the_end(stream: Stream) -> list[torch.Tensor]:
    """For each batch of a stream that has run every block, the gradient at the last block's output."""
    randomness = torch.Generator().manual_seed(0)
    gradients = []
    for number, output in enumerate(stream.outputs):
        hidden = hidden_of(output)
        # The head reads each position alone, so a long sample's logits are never held whole.
        at_once = max(1, TOKENS_IN_A_BATCH // len(hidden))
        spans: list[torch.Tensor] = []
        for start in range(0, hidden.shape[1], at_once):
            positions = slice(start, start + at_once)
            part = _as_leaf(hidden[:, positions])
            with torch.enable_grad():
                logits = stream.logits_at(number, positions, part, output)
            spans += torch.autograd.grad(logits, part, random_gradient(logits.detach(), randomness))
        gradients.append(torch.cat(spans, dim=1))
    return gradients


def random_gradient(logits: torch.Tensor, randomness: torch.Generator) -> torch.Tensor:
    """A gradient for the logits whose covariance is their Fisher information, diag(p) - ppᵀ.

    The loss on a token drawn from p has such a gradient too. This one lets every token speak, each with a random sign,
    so that less text gives the same estimate.
    """
    probabilities = logits.softmax(-1)
    vocabulary = logits.shape[-1]
    # Each position takes its own window of one row of signs, which is far quicker than drawing them all.
    signs = 2 * torch.randint(2, (2 * vocabulary,), generator=randomness).to(logits) - 1
    starts = torch.randint(vocabulary, logits.shape[:-1], generator=randomness).to(logits.device)
    noise = signs.unfold(0, vocabulary, 1)[starts].mul_(probabilities.sqrt())
    return noise.addcmul_(probabilities, noise.sum(-1, keepdim=True), value=-1)


def run_with_gradients(block: Any, call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    """Runs a block so that gradients can pass through it. Returns its input and its output."""
    args, kwargs = call
    kwargs = dict(kwargs)
    hidden = _as_leaf(args[0] if args else kwargs.pop("hidden_states"))
    with torch.enable_grad():
        return hidden, hidden_of(block(hidden, *args[1:], **kwargs))


def gradient_before(block: Any, call: Call, after: torch.Tensor) -> torch.Tensor:
    """Runs the block again, and carries the gradient `after` it back to its input."""
    hidden, output = run_with_gradients(block, call)
    before: torch.Tensor = torch.autograd.grad(output, hidden, after)[0]
    return before


def _as_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())
