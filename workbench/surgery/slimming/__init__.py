"""Removing channels, MLP units and heads from any model, with a check of every cut."""
