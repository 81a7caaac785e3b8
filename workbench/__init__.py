"""A workbench for operating on PyTorch models."""

from workbench.errors import WorkbenchError

__all__ = ["WorkbenchError"]
