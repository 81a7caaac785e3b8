"""Zeroing weights, and the masks that keep them zero."""
