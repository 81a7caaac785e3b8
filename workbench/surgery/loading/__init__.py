"""Loading a checkpoint into a model that it may not quite fit."""
