"""What each scheme is: the tensors that store it, its grid of values, and how to decode it."""
