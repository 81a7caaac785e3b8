"""Removing whole blocks."""

from workbench.surgery.removing.edit import remove

__all__ = ["remove"]
