"""A workbench for operating on PyTorch models."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from workbench.analysis.channels.listing import ChannelGroup, ChannelGroups
from workbench.base.errors import WorkbenchError
from workbench.base.moved_classes import register_old_paths
from workbench.bench import Workbench
from workbench.checkpoints.fingerprints import fingerprint
from workbench.checkpoints.placeholder import Placeholder
from workbench.editing.recipe import Recipe
from workbench.exploring import Checkpoint, Diff, Timeline, convert_checkpoint, diff, open_checkpoint, timeline
from workbench.model.structure.selection import Selection
from workbench.saving.export.export import ExportReport, export
from workbench.saving.pretrained.saving import PretrainedReport, save_pretrained
from workbench.saving.restoring import restore
from workbench.saving.streaming.applying import apply_to_checkpoint
from workbench.saving.streaming.merging import merge_checkpoints
from workbench.saving.streaming.writing import ApplyReport
from workbench.surgery.assembling.features import FeatureModel
from workbench.surgery.loading.building import build_model
from workbench.surgery.loading.pretrained import load_pretrained
from workbench.surgery.loading.report import LoadReport
from workbench.surgery.merging.searching import SoupReport
from workbench.surgery.new_layers.adapters import register_adapter
from workbench.surgery.pruning.methods import register_pruning_method
from workbench.surgery.replacing.registry import register_replacement
from workbench.surgery.report import Report
from workbench.surgery.shrinking.report import ShrinkReport
from workbench.surgery.slimming.report import SlimReport
from workbench.surgery.slimming.resizing import resize_to
from workbench.surgery.slimming.shape_files import save_shapes
from workbench.training.resuming.folder import CheckpointFolder
from workbench.training.resuming.latest import latest_checkpoint
from workbench.training.resuming.resuming import Resumed, resume
from workbench.training.resuming.saving import save_checkpoint
from workbench.training.resuming.sharded_saving import save_distributed
from workbench.views.extraction import ExtractedLora, extract_lora

register_old_paths()

if TYPE_CHECKING:
    from workbench import widgets as widgets
else:

    def __getattr__(name: str) -> ModuleType:
        """`workbench.widgets` is imported on first use, so that a script loads no display library."""
        if name != "widgets":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")


__all__ = [
    "ApplyReport",
    "ChannelGroup",
    "ChannelGroups",
    "Checkpoint",
    "CheckpointFolder",
    "Diff",
    "ExportReport",
    "ExtractedLora",
    "FeatureModel",
    "LoadReport",
    "Placeholder",
    "PretrainedReport",
    "Recipe",
    "Report",
    "Resumed",
    "Selection",
    "ShrinkReport",
    "SlimReport",
    "SoupReport",
    "Timeline",
    "Workbench",
    "WorkbenchError",
    "apply_to_checkpoint",
    "build_model",
    "convert_checkpoint",
    "diff",
    "export",
    "extract_lora",
    "fingerprint",
    "latest_checkpoint",
    "load_pretrained",
    "merge_checkpoints",
    "open_checkpoint",
    "register_adapter",
    "register_pruning_method",
    "register_replacement",
    "resize_to",
    "restore",
    "resume",
    "save_checkpoint",
    "save_distributed",
    "save_pretrained",
    "save_shapes",
    "surgery",
    "timeline",
    "training",
]
