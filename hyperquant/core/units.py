"""Sizes and durations, as messages and reports give them."""

_UNITS = {"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3}


def in_bytes(count: float | None) -> str:
    """Return a number of bytes in a decimal unit, such as "1.25 GB", or "unknown" for None."""
    if count is None:
        return "unknown"
    unit = next((unit for unit in _UNITS if abs(count) >= _UNITS[unit]), "kB")
    decimals = 2 if abs(count) < 10 * _UNITS[unit] else 1
    return f"{count / _UNITS[unit]:.{decimals}f} {unit}"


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
