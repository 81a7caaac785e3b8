"""Reversible changes to a model: what makes every edit all-or-nothing, and undo exact."""

from workbench.model.journal.journal import Journal

__all__ = ["Journal"]
