"""Tries a cut on stand-in tensors, finds the sizes that the code remembers, and proves the result."""
