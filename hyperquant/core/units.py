"""Sizes and durations, as messages and reports give them."""


def in_bytes(count: float | None) -> str:
    """Return a number of bytes in a decimal unit, such as "1.25 GB", or "unknown" for None."""
    if count is None:
        return "unknown"
    unit, unit_bytes = _largest_unit(abs(count))
    if abs(count) < 10 * unit_bytes:
        return f"{count / unit_bytes:.2f} {unit}"
    return f"{count / unit_bytes:.1f} {unit}"


def in_gib(count: float | None) -> str:
    """Return a number of bytes in GiB, which is what a GPU's makers mean by "GB", or "unknown" for None."""
    if count is None:
        return "unknown"
    return f"{count / 2**30:.2f} GiB"


def in_time(seconds: float) -> str:
    """Return a duration in the one unit that suits it, such as "12 min"."""
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def _largest_unit(count: float) -> tuple[str, float]:
    for unit, unit_bytes in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= unit_bytes:
            return unit, unit_bytes
    return "kB", 1e3
