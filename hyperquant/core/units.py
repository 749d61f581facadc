"""Sizes, as messages and reports give them."""


def in_bytes(count: float | None) -> str:
    if count is None:
        return "unknown"
    unit, size = next(((u, s) for u, s in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if abs(count) >= s), ("kB", 1e3))
    return f"{count / size:.{2 if abs(count) < 10 * size else 1}f} {unit}"


def in_gib(count: float | None) -> str:
    """For a GPU's memory, whose makers mean GiB by "GB"."""
    return "unknown" if count is None else f"{count / 2**30:.2f} GiB"
