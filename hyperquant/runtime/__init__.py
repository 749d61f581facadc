"""Runs a model one block at a time: the reader of its weights, its skeleton, and the stream of activations."""
