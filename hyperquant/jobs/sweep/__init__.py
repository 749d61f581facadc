"""Many jobs at once: their grid, their processes, and what they share."""
