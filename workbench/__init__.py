"""A workbench for operating on PyTorch models."""

from workbench import surgery, training
from workbench.bench import Workbench
from workbench.checkpoints import (
    Checkpoint,
    CheckpointFolder,
    Diff,
    LoadReport,
    Placeholder,
    Resumed,
    build_model,
    convert_checkpoint,
    diff,
    latest_checkpoint,
    load_pretrained,
    open_checkpoint,
    resume,
    save_checkpoint,
)
from workbench.distributed.saving import save_distributed
from workbench.editing.recipe import Recipe
from workbench.editing.restoring import restore
from workbench.errors import WorkbenchError
from workbench.exporting import ExportReport, export
from workbench.streaming import ApplyReport, apply_to_checkpoint
from workbench.surgery.channels import ChannelGroup, ChannelGroups, SlimReport, resize_to, save_shapes
from workbench.surgery.pruning.methods import register_pruning_method
from workbench.surgery.rebuilding.adapters import register_adapter
from workbench.surgery.rebuilding.features import FeatureModel
from workbench.surgery.replacing.registry import register_replacement
from workbench.surgery.report import Report
from workbench.surgery.selection import Selection
from workbench.surgery.shrinking.report import ShrinkReport

__all__ = [
    "ApplyReport",
    "ChannelGroup",
    "ChannelGroups",
    "Checkpoint",
    "CheckpointFolder",
    "Diff",
    "ExportReport",
    "FeatureModel",
    "LoadReport",
    "Placeholder",
    "Recipe",
    "Report",
    "Resumed",
    "Selection",
    "ShrinkReport",
    "SlimReport",
    "Workbench",
    "WorkbenchError",
    "apply_to_checkpoint",
    "build_model",
    "convert_checkpoint",
    "diff",
    "export",
    "latest_checkpoint",
    "load_pretrained",
    "open_checkpoint",
    "register_adapter",
    "register_pruning_method",
    "register_replacement",
    "resize_to",
    "restore",
    "resume",
    "save_checkpoint",
    "save_distributed",
    "save_shapes",
    "surgery",
    "training",
]
