"""Merging the weights of several checkpoints."""
