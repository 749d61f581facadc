"""Where an export's KL divergence comes from, and the override that would win the most of it back."""
