"""Shrinking a model to a budget of multiply-adds, parameters or time."""
