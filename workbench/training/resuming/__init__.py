"""Saving and resuming a training run, in one process or several."""
