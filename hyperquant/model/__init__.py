"""A checkpoint's facts and its family, from its config and tensor headers. Nothing here imports torch."""
