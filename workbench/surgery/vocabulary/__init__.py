"""Trimming a vocabulary: the edit, what it keeps, the data that follows, and its check."""
