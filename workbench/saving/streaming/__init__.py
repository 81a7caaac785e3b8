"""Models that do not fit: weights that stay in their files, and recipes applied one tensor at a time."""
