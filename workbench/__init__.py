"""A workbench for operating on PyTorch models."""

from workbench import surgery
from workbench.bench import Workbench
from workbench.checkpoints import convert_checkpoint, diff, open_checkpoint
from workbench.editing.recipe import Recipe
from workbench.editing.saved_model import restore
from workbench.errors import WorkbenchError
from workbench.surgery.replacing.registry import register_replacement
from workbench.surgery.report import Report
from workbench.surgery.selection import Selection

__all__ = [
    "Recipe",
    "Report",
    "Selection",
    "Workbench",
    "WorkbenchError",
    "convert_checkpoint",
    "diff",
    "open_checkpoint",
    "register_replacement",
    "restore",
    "surgery",
]
