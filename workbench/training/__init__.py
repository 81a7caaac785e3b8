"""What a training loop needs after surgery. These serve your own loop; none of them runs it."""

from workbench.tensors.batches import batch_size, call_model, to_device, to_precision
from workbench.tensors.ranks import average_over_ranks, rank_zero_first
from workbench.training.arrays import export_batch, export_run
from workbench.training.callbacks import add_trainer_callback, lightning_callback
from workbench.training.controls import OptimizerControls
from workbench.training.ddp import wrap_ddp
from workbench.training.environment import default_device, model_device, seed_everything
from workbench.training.gradient_norms import gradient_norm, layer_gradient_norms
from workbench.training.gradual import GradualPruning, GradualUnfreezing
from workbench.training.images import denormalize
from workbench.training.loaders import LimitedLoader, endless
from workbench.training.precision import MixedPrecision
from workbench.training.rate_schedules import OneCycle, WarmupCosine
from workbench.training.watching import Sample, Watcher
from workbench.training.weight_decay import decouple_weight_decay

__all__ = [
    "GradualPruning",
    "GradualUnfreezing",
    "LimitedLoader",
    "MixedPrecision",
    "OneCycle",
    "OptimizerControls",
    "Sample",
    "WarmupCosine",
    "Watcher",
    "add_trainer_callback",
    "average_over_ranks",
    "batch_size",
    "call_model",
    "decouple_weight_decay",
    "default_device",
    "denormalize",
    "endless",
    "export_batch",
    "export_run",
    "gradient_norm",
    "layer_gradient_norms",
    "lightning_callback",
    "model_device",
    "rank_zero_first",
    "seed_everything",
    "to_device",
    "to_precision",
    "wrap_ddp",
]
