"""Plumbing that knows nothing of models: errors, argument checks, atomic files, progress, interrupts and formats."""
