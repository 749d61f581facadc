"""Whether this process is hyperquant's own command, or a program that calls it."""

is_ours = False
"""If so, a shortcut that would change a library for its other users harms nobody."""
