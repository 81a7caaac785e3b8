"""Code that reads a model and never edits it."""
