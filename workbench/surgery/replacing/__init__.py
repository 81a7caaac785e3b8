"""Putting other layers in the place of a model's own."""
