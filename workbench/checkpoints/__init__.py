"""Reading, comparing, loading and saving checkpoints."""

from workbench.checkpoints.checkpoint import Checkpoint, open_checkpoint
from workbench.checkpoints.compare import Diff, diff
from workbench.checkpoints.convert import convert_checkpoint
from workbench.checkpoints.placeholder import Placeholder

__all__ = ["Checkpoint", "Diff", "Placeholder", "convert_checkpoint", "diff", "open_checkpoint"]
