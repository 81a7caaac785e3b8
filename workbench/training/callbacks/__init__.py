"""Gradual schedules and `watch` in other people's training loops. Their libraries are imported only on request."""

from workbench.training.callbacks.for_lightning import lightning_callback
from workbench.training.callbacks.for_transformers import add_trainer_callback

__all__ = ["add_trainer_callback", "lightning_callback"]
