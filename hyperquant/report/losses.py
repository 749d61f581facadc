"""Where a run's loss comes from, and what its text shows, in sums and sentences."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from hyperquant.core.measurements import KV_CACHE, Fidelity, Losses, Remedy
from hyperquant.core.result import Result
from hyperquant.core.units import in_bytes

_ROLE_TITLES = {"mlp": "MLP", "shared_experts": "shared experts"}
# Beyond this factor between the traced and the measured KL divergence, much of it has another cause.
_MOST_SCALING = 3


@dataclass(frozen=True)
class Kind:
    """One kind of layer in all blocks, with its shares of the loss and of the quantized weights, from 0 to 1."""

    title: str
    loss: float
    weights: float


def kind_title(role: str, layers: str) -> str:
    """Returns the name of a kind of layer, such as "MLP gate/up"."""
    title = _ROLE_TITLES.get(role, role)
    if role in ("experts", "head"):
        return title
    if layers == KV_CACHE:
        return layers
    return f"{title} {layers.replace(', ', '/')}"


def by_kind(losses: Losses) -> list[Kind]:
    """Returns each kind of layer, the one with the most loss first."""
    kl: dict[str, float] = defaultdict(float)
    weights: Counter[str] = Counter()
    for loss in losses.groups:
        title = kind_title(loss.role, loss.layers)
        kl[title] += loss.kl
        weights[title] += loss.weights
    kinds = [Kind(title, kl[title] / (sum(kl.values()) or 1), weights[title] / (weights.total() or 1)) for title in kl]
    return sorted(kinds, key=lambda kind: -kind.loss)


def method(result: Result) -> str:
    """Returns the note that says how the shares were estimated, and warns if they explain the KL divergence badly."""
    assert result.losses is not None
    assert result.fidelity.kl
    note = (
        f"These are estimates, from {result.losses.tokens:,} tokens. The error in each part's output counts by how "
        "much it moves the predictions, and the shares are scaled to the measured KL divergence."
    )
    traced = result.losses.traced_kl or 0
    if not 1 / _MOST_SCALING < traced / result.fidelity.kl < _MOST_SCALING:
        note += f" Unscaled they add up to {traced:.2g}, far from {result.fidelity.kl:.2g}, so take them as rough."
    return note


def remedy_action(remedy: Remedy) -> str:
    """Returns a sentence that says which layers a remedy changes."""
    blocks_by_kind: dict[str, list[int]] = defaultdict(list)
    for block, role, layers in remedy.groups:
        blocks = blocks_by_kind[kind_title(role, layers)]
        if block is not None:
            blocks.append(block)
    places = []
    for title, blocks in blocks_by_kind.items():
        if len(blocks) > 1:
            title += f" in blocks {_in_ranges(blocks)}"
        elif blocks:
            title += f" in block {blocks[0]}"
        places.append(title)
    if remedy.scheme:
        return f"Use {remedy.scheme} for {'; '.join(places)}."
    return f"Leave these unquantized: {'; '.join(places)}."


def _in_ranges(numbers: list[int]) -> str:
    """Rising numbers, with those that follow each other joined: "0-3, 7"."""
    runs: list[list[int]] = []
    for number in numbers:
        if not runs or runs[-1][-1] != number - 1:
            runs.append([])
        runs[-1].append(number)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def remedy_effect(result: Result) -> str | None:
    """Returns a sentence that says what the run's remedy costs and should gain, or None if it has none."""
    if result.losses is None or result.losses.remedy is None or not result.fidelity.kl:
        return None
    remedy = result.losses.remedy
    cost = "no more bytes"
    if remedy.extra_bytes > 0:
        cost = f"{in_bytes(remedy.extra_bytes)} more ({remedy.extra_bytes / (result.size.export_bytes or 1):+.1%})"
    kl = result.fidelity.kl
    return f"For {cost}, KL should fall by an estimated {remedy.kl_gain / kl:.0%}, to about {kl - remedy.kl_gain:#.2g}."


def ungraded_note(fidelity: Fidelity) -> str | None:
    """Returns sentences on the tokens that were fed and not graded, or None if there are none."""
    if not fidelity.ungraded_tokens:
        return None
    note = (
        f"Another {fidelity.ungraded_tokens:,} tokens were fed and not graded, since a served model is given them and "
        "does not predict them: the chat template's own, and the prompts in chats."
    )
    if fidelity.template:
        note += f" On the template's {fidelity.template.tokens:,}, KL is {fidelity.template.kl:.3g}."
    return note


def visible(token: str) -> str:
    """Returns a token with marks for its white space, which is often all that tells two tokens apart."""
    return token.replace(" ", "␣").replace("\n", "↵").replace("\t", "⇥")
