"""What an adapter does to one tensor of its base. The strings in these values name the adapter's tensors."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExpertShare:
    """The part that a tensor takes of an update to all of a block's experts."""

    count: int
    number: int | None = None
    """The expert whose weight the tensor is, or None if it holds them all."""
    first_row: int = 0
    is_transposed: bool = False


@dataclass(frozen=True)
class Update:
    """The low-rank term scale x B A, which is added to a weight."""

    a: str
    b: str
    scale: float
    rounds_first: bool
    """Whether peft rounds the term to the weight's type before it adds it, as it does for all but linear layers."""
    is_embedding: bool = False
    """An embedding's weight is the transpose of that term."""
    magnitude: str | None = None
    """DoRA's lengths."""
    taken_from_base: str | None = None
    """The initialisation whose first factors must be taken out of the weight before."""
    experts: ExpertShare | None = None


@dataclass(frozen=True)
class Change:
    """How a tensor of the merged model is computed."""

    start: str
    """The base's tensor that it starts as, or else the adapter's."""
    starts_in_adapter: bool = False
    updates: tuple[Update, ...] = ()
    rows: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """Trained rows of an embedding, each set with its tokens."""
    added: tuple[str, float] | None = None
    """For a bias: the bias of B, and its scale."""

    @property
    def parts(self) -> list[str]:
        """The adapter's tensors that it needs."""
        names = [name for name, _ in self.rows]
        if self.starts_in_adapter:
            names.append(self.start)
        if self.added:
            names.append(self.added[0])
        for update in self.updates:
            names += filter(None, (update.a, update.b, update.magnitude))
        return names
