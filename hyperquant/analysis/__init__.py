"""Which layers cost most, and where to spend bytes: for a goal's search, and for the report."""
