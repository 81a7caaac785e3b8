"""Models that do not fit: weights that stay in their files, and recipes applied one tensor at a time."""

from workbench.streaming.applying import ApplyReport, apply_to_checkpoint

__all__ = ["ApplyReport", "apply_to_checkpoint"]
