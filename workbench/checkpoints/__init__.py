"""Checkpoint files, with no model: reading, renaming, comparing and writing them."""
