"""Reading, comparing, loading and saving checkpoints."""

from workbench.checkpoints.building import build_model
from workbench.checkpoints.checkpoint import Checkpoint, open_checkpoint
from workbench.checkpoints.compare import Diff, diff
from workbench.checkpoints.convert import convert_checkpoint
from workbench.checkpoints.latest import latest_checkpoint
from workbench.checkpoints.load_report import LoadReport
from workbench.checkpoints.placeholder import Placeholder
from workbench.checkpoints.pretrained import load_pretrained
from workbench.checkpoints.resuming import Resumed, resume
from workbench.checkpoints.saving import CheckpointFolder, save_checkpoint

__all__ = [
    "Checkpoint",
    "CheckpointFolder",
    "Diff",
    "LoadReport",
    "Placeholder",
    "Resumed",
    "build_model",
    "convert_checkpoint",
    "diff",
    "latest_checkpoint",
    "load_pretrained",
    "open_checkpoint",
    "resume",
    "save_checkpoint",
]
